"""The normalisers and datasets that release 0.1.0 wrote open whole. Never write these files again."""

import json
import shutil
from pathlib import Path

import minari
import pytest

from shmvec import DatasetReader, DatasetWriter, Normalizer, WorkerSet
from tests.released.files import DATASETS, write
from tests.support import assert_same
from tests.workerset.parts import assert_same_fragments

OLD = Path(__file__).with_name("files_0_1_0")
each_dataset = pytest.mark.parametrize("name", DATASETS)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    """The folder, the normaliser and the episodes of the same program on this release."""
    normalizer, fragments = write(folder := tmp_path_factory.mktemp("today"))
    for fragment in fragments.values():
        fragment.truncated[-1] = True  # As the writer marks an unfinished episode.
    return folder, normalizer, {name: list(fragment.split()) for name, fragment in fragments.items()}


@pytest.mark.filterwarnings("error")
def test_the_normaliser_loads_and_todays_file_only_adds_a_checksum(today):
    assert Normalizer.load(OLD / "normalizer.json").state_dict() == today[1].state_dict()
    old, new = (json.loads((folder / "normalizer.json").read_text()) for folder in (OLD, today[0]))
    assert new == old | {"checksum": new["checksum"]}


@each_dataset
def test_a_dataset_is_read_and_replayed(name, today):
    reader, want = DatasetReader(OLD / name), today[2][name]
    assert_same_fragments(reader, want)
    assert repr(reader[0].obs) == repr(want[0].obs)  # In the same order of keys.
    assert reader.observation_space == DATASETS[name][0]().observation_space
    options = {"num_workers": 0, "fragment_length": 3, "shuffle_input": False}
    with WorkerSet(*DATASETS[name], input=reader, **options) as workers:
        assert_same_fragments(workers.sample(), want[:1])


@each_dataset
def test_a_dataset_is_appended_to_and_minari_reads_it(name, today, tmp_path, monkeypatch):
    env, episodes = DATASETS[name][0](), today[2][name]
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    path = shutil.copytree(OLD / name, tmp_path / name)
    with DatasetWriter(path, env.observation_space, env.action_space) as writer:
        assert minari.list_local_datasets()[name]["dataset_size"] > 0
        writer.write(episodes)
    assert_same_fragments(DatasetReader(path), episodes * 2)
    assert_same([each.actions for each in minari.load_dataset(name)], [each.actions for each in episodes * 2])
