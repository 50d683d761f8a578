"""`shmvec serve` names envs as the other commands do."""

import subprocess
import sys

import shmvec
from tests.server.support import serving, status_or_none
from tests.support import eventually

SOURCE = """\
import gymnasium


def lakes(count):
    maps = ["F" * start + "SG".ljust(count - start + 1, "F") for start in range(count)]
    return [lambda row=row: gymnasium.make("FrozenLake-v1", desc=[row]) for row in maps]
"""


def test_a_list_from_a_file_with_keywords_and_a_wrapper(tmp_path):
    (file := tmp_path / "my lakes.py").write_text(SOURCE)
    flags = [
        "--env-kwargs",
        "count:3",
        "--env-wrapper",
        "gymnasium.wrappers.TimeLimit",
        "max_episode_steps:1",
    ]
    command = [sys.executable, "-m", "shmvec", "serve", f"{file}:lakes", "--name", "lakes", *flags]
    with subprocess.Popen(command) as server:
        try:
            assert eventually(lambda: server.poll() is not None or status_or_none("lakes"))
            with shmvec.connect("lakes") as envs:
                assert envs.reset(seed=0)[0].tolist() == [0, 1, 2]
                assert envs.step([0, 0, 0])[3].all()
        finally:
            server.terminate()


def test_a_count_beside_a_function_that_returns_a_list_is_refused(tmp_path):
    (file := tmp_path / "lakes.py").write_text(SOURCE)
    with serving(tmp_path, "lakes", "--env-kwargs", "count:2", env=f"{file}:lakes", num_envs=2) as server:
        assert server.wait(60) == 2
    assert "leave --num-envs out" in server.log.read_text()


def test_a_game_whose_players_take_turns(tmp_path):
    with (
        serving(tmp_path, "game", env="tests.cli.masked_envs:game", num_envs=2),
        shmvec.connect("game") as envs,
    ):
        envs.reset(seed=0)
        for move in 0, 3, 1, 4, 2:
            _, rewards, *_ = envs.step([move, move])
        assert rewards.tolist() == [[1, -1]] * 2
