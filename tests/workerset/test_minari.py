"""Datasets beside Minari's own readers, writers and commands."""

import json
import subprocess
import sys

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.cli import app
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from typer.testing import CliRunner

from shmvec import DatasetError, DatasetReader, DatasetWriter
from tests.support import assert_same
from tests.workerset.parts import alone, assert_same_fragments

UNSORTED = spaces.Dict(
    [
        ("z", spaces.Discrete(3, start=-1, dtype=np.int8)),
        (
            "a",
            spaces.Tuple(
                [spaces.Dict([("y", spaces.Box(0, 1)), ("b", spaces.Discrete(9, dtype=np.uint16))])]
            ),
        ),
    ]
)


class Unsorted(gym.Env):
    observation_space = action_space = UNSORTED

    def __init__(self, context=None):
        pass

    def reset(self, *, seed=None, options=None):
        return UNSORTED.sample(), {}

    def step(self, action):
        return UNSORTED.sample(), 1.0, True, False, {"name": "é", "at": (1, 2)}


def echo(obs):
    return obs, {"value": obs["z"], "state": {"h": obs["z"], "c": obs["z"]}}


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    return tmp_path


def record(path):
    with alone(Unsorted, echo, output=path, fragment_length=1) as workers:
        return [workers.sample()[0] for _ in range(2)]


def write_with_minari(path, infos):
    space, no = spaces.Discrete(3), [False, False]
    episode = EpisodeBuffer(None, None, None, [0, 1, 2], [1, 1], [1, 2], no, no, infos)
    MinariStorage.new(path / "data", space, space).update_episodes([episode])


def test_spaces_and_columns_keep_their_key_order_and_dtypes(root):
    sampled, reader = record(root / "run-v0"), DatasetReader(root / "run-v0")
    assert repr(reader.observation_space) == repr(reader.action_space) == repr(UNSORTED)
    assert reader.observation_space == UNSORTED
    with alone(Unsorted, echo, input=reader, fragment_length=1, shuffle_input=False) as workers:
        (replayed,) = workers.sample()
    for name in "obs", "last_obs", "actions", "extras":
        assert repr(getattr(replayed, name)) == repr(getattr(sampled[0], name))


def test_minaris_commands_list_show_and_combine_our_datasets(root):
    sampled = record(root / "run-v0")
    record(root / "group/inner-v1")
    record(root / "group/inner-v1")
    listed = minari.list_local_datasets()
    assert list(listed) == ["run-v0", "group/inner-v1"]
    shards = (root / "group/inner-v1/data/shards").iterdir()
    assert listed["group/inner-v1"]["dataset_size"] == pytest.approx(
        sum(s.stat().st_size for s in shards) / 1e6
    )
    for words in ["list", "local"], ["show", "run-v0"]:
        assert "run-v0" in CliRunner().invoke(app, words, catch_exceptions=False).output
    minari.combine_datasets([minari.load_dataset("run-v0")], "copy-v0")
    copied = DatasetReader(root / "copy-v0")
    assert_same_fragments(copied, sampled, "episode_ids", "worker_index", "vector_index")
    assert list(copied.observation_space) == list(copied[0].obs)


def test_a_dataset_that_minari_has_open_is_read_and_appended_to(root):
    sampled = record(root / "run-v0")
    theirs = minari.load_dataset("run-v0").iterate_episodes()
    next(theirs)
    assert_same_fragments(DatasetReader(root / "run-v0"), sampled)
    with DatasetWriter(root / "run-v0", UNSORTED, UNSORTED) as writer:
        assert writer.write(sampled) == 4
    assert [episode.id for episode in theirs] == [1]
    assert_same_fragments(DatasetReader(root / "run-v0"), sampled * 2)


def test_a_file_that_another_process_writes_is_called_locked(root):
    write_with_minari(root, None)
    source = "import h5py, sys; file = h5py.File(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", source, root / "data/main_data.hdf5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(DatasetError, match="is locked; wait"):
            DatasetReader(root)[0]
    assert DatasetReader(root)[0].infos == [{}, {}]


def test_infos_that_minari_wrote_keep_their_types(root):
    columns = {"name": ["", "é", "b"], "raw": [b"", b"x", b"y"], "at": ([0, 1, 2], {"s": ["p", "q", "r"]})}
    write_with_minari(root, columns | {"seen": np.eye(3, dtype=np.float32), "level": 7})
    with pytest.warns(UserWarning, match="the info 'level' is left out"):
        (episode,) = DatasetReader(root)
    want = {"name": "é", "raw": b"x", "at": (np.int64(1), {"s": "q"}), "seen": np.float32([0, 1, 0])}
    assert_same(episode.infos[0], want)


def test_a_dataset_with_an_env_in_place_of_spaces_is_read(root):
    MinariStorage.new(root / "data", env_spec=gym.spec("CartPole-v1"))
    metadata = json.loads((file := root / "data/metadata.json").read_text())
    file.write_text(json.dumps({key: value for key, value in metadata.items() if "space" not in key}))
    assert DatasetReader(root).action_space == spaces.Discrete(2)
