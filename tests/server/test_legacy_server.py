"""A server on Gymnasium 0.29.1 and numpy 1.26, and a trainer on the newest versions. And the reverse."""

import subprocess

import gymnasium as gym
import numpy as np
import pytest

import shmvec
from tests.server import envs as served
from tests.server.support import assert_equals_a_serial_run, serving, stand_still
from tests.support import ROOT, assert_same

LEGACY = ROOT / ".venv-legacy/bin/python"

OLD_TRAINER = """
import gymnasium as gym, numpy as np, shmvec
from tests.server.envs import Walk
from tests.support import assert_same

assert (gym.__version__, np.__version__[:4]) == ("0.29.1", "1.26")
with shmvec.connect("walk") as envs, shmvec.ShmVectorEnv([Walk] * 4, num_workers=0) as owned:
    assert envs.single_observation_space == owned.single_observation_space
    assert_same(envs.reset(seed=1), owned.reset(seed=1))
    for _ in range(12):
        assert_same(result := envs.step([0, 1, 2, -1]), owned.step([0, 1, 2, -1]))
        if "final_observation" in result[4]:
            print(envs.metadata["autoreset_mode"].value, *envs.call("versions")[0])
"""


@pytest.fixture(scope="module", autouse=True)
def legacy(sockets, tmp_path_factory):
    assert LEGACY.exists(), "the legacy environment is missing; `make test` builds it"
    folder = tmp_path_factory.mktemp("old")
    with serving(folder, "old", env="tests.server.envs:Museum", workers=2, python=LEGACY):
        yield


@pytest.mark.parametrize("mode", [{}, {"autoreset_mode": "SameStep"}])
def test_trajectories_equal_a_serial_run_on_the_newest_versions(mode):
    with shmvec.connect("old", **mode) as envs:
        assert envs.call("versions")[0] == ("0.29.1", "1.26.4")
        assert not gym.__version__.startswith("0.") and not np.__version__.startswith("1.")
        assert envs.metadata["autoreset_mode"].value == mode.get("autoreset_mode", "NextStep")
        assert_equals_a_serial_run(envs, seed=7)


def test_spaces_values_and_errors_cross():
    with shmvec.connect("old") as envs:
        its_spaces, its_values, mission = envs.get_attr("exhibits")[0]
        assert its_spaces == served.every_space()
        assert list(its_spaces[9]) == ["z", "a"]
        assert not its_spaces[2].is_bounded("below")
        assert_same(its_values, served.every_value())
        assert "Mission(fetch)" in repr(mission)
        assert_same(envs.call("echo", served.every_value())[0], served.every_value())
        assert envs.call("echo", served.every_space())[0] == served.every_space()
        with pytest.raises(served.Jammed, match="axle 3"):
            envs.call("fail", "jam")
        envs.reset(seed=0)
        envs.set_attr("trouble", [None, None, "raise", None])
        with pytest.raises(KeyError, match="no such gear") as caught:
            stand_still(envs)
        assert caught.value.__notes__ == ["Raised by env 2, during step."]


def test_an_old_trainer_gets_its_own_gymnasiums_conventions_from_a_new_server(walk):
    done = subprocess.run([LEGACY, "-c", OLD_TRAINER], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[0] == f"SameStep {gym.__version__} {np.__version__}"
