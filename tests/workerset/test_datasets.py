"""Experience on disk."""

import collections
import dataclasses
import itertools
import json
import os
import re
import shutil

import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from shmvec import DatasetError, DatasetReader, DatasetWriter, Fragment, UsageError, WorkerSet
from tests.support import Counter, assert_same, run_script
from tests.workerset.parts import (
    Constant,
    Nested,
    Noisy,
    Relay,
    alone,
    assert_same_fragments,
    cartpole,
    nested_policy,
)

SPACES = Counter.observation_space, Counter.action_space


def record(path, episodes, action=0):
    """Episodes of 3 steps, each in its own shard."""
    with alone(output=path, fragment_length=3) as workers:
        workers.local_worker().get_policy().value[0] = action
        return [workers.sample()[0] for _ in range(episodes)]


@pytest.mark.parametrize(("creator", "policy"), [(Nested, nested_policy), (cartpole, Noisy)])
def test_what_is_read_equals_what_was_sampled_and_minari_agrees(creator, policy, tmp_path, monkeypatch):
    with alone(creator, policy, output=tmp_path / "run-v1", fragment_length=4, max_steps=5) as workers:
        sampled = [(workers.sample()[0], workers.sync_weights())[0] for _ in range(5)]
        assert workers.stats()["episodes_written"] == 4
    whole, reader = Fragment.concat(sampled), DatasetReader(tmp_path / "run-v1")
    assert_same_fragments(reader, [whole[k : k + 5] for k in range(0, 20, 5)], "last_rows", "last_obs")
    assert_same(Fragment.concat(reader).next_obs, whole.next_obs)
    assert reader[1].versions.tolist() == [1, 1, 1, 2, 2]

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    dataset = minari.load_dataset("run-v1")
    assert (dataset.total_episodes, dataset.total_steps, list(minari.list_local_datasets())) == (
        4,
        20,
        ["run-v1"],
    )
    obs, want = dataset[3].observations, whole.obs
    if creator is Nested:
        obs, want = obs["image"], want["image"]
    assert_same(obs[:5], want[15:])


def test_unfinished_episodes_are_written_as_truncated_and_a_later_writer_appends(tmp_path):
    with alone(output=tmp_path, fragment_length=4, envs_per_worker=2) as workers:
        workers.sample()
        with pytest.raises(DatasetError, match="another writer has"):
            DatasetWriter(tmp_path, *SPACES)
    fragments = record(tmp_path, 2)
    with DatasetWriter(tmp_path, *SPACES) as writer:
        assert writer.write([fragments[0][:2], fragments[1][1:]]) == 7  # The first never goes on.
    ends = [(len(e), e.t[0], e.truncated[-1]) for e in DatasetReader(tmp_path)]
    assert ends == [(3, 0, 0), (4, 0, 0), (1, 0, 1), (3, 0, 0), (3, 0, 0), (2, 0, 1), (2, 1, 0)]
    with pytest.raises(UsageError, match="is closed"):
        writer.write(fragments)


def test_episodes_stay_whole_when_fragments_were_concatenated_first(tmp_path):
    with alone(fragment_length=5, envs_per_worker=2) as workers, DatasetWriter(tmp_path, *SPACES) as writer:
        for _ in range(12):
            writer.write(Fragment.concat(workers.sample()))
        unfinished = workers.sample()[0][:2]
        with pytest.raises(ValueError, match="overlapping steps"):
            writer.write(Fragment.concat([unfinished, dataclasses.replace(unfinished, agent_id="other")]))
    assert collections.Counter(map(len, DatasetReader(tmp_path))) == {3: 20, 4: 15}


def test_what_cannot_be_stored_is_refused_and_changes_nothing(tmp_path):
    (good,), (bad,) = record(tmp_path / "a", 1), record(tmp_path / "b", 1)
    bad.infos[0]["x"] = object()
    with DatasetWriter(tmp_path / "a", *SPACES) as writer:
        with pytest.raises(TypeError, match=r"object cannot be stored.*infos=False"):
            writer.write([good, bad])
        with pytest.raises(TypeError, match="the extra 'name' holds <U1"):
            writer.write(dataclasses.replace(good, extras={"name": np.array([*"abc"])}))
        assert writer.write(good) == 2
    with DatasetWriter(tmp_path / "a", *SPACES, infos=False) as writer:
        assert writer.write(bad) == 3
    with pytest.raises(DatasetError, match="holds another action_space"):
        DatasetWriter(tmp_path / "a", SPACES[0], spaces.Discrete(2))
    with pytest.raises(TypeError, match=r"observation_space\['x'\] is a Sequence"):
        DatasetWriter(tmp_path / "c", spaces.Dict(x=spaces.Sequence(SPACES[1])), SPACES[1])
    with (
        DatasetWriter(tmp_path / "d", SPACES[1], SPACES[1]) as writer,
        pytest.raises(ValueError, match="shape"),
    ):
        writer.write(good)
    with pytest.raises(DatasetError, match="holds no episode yet"):
        alone(input=tmp_path / "d")
    with pytest.raises(DatasetError, match="but this set has"):
        alone(lambda _: Nested(), nested_policy, input=tmp_path / "a")
    with pytest.raises(DatasetError, match="there is no dataset at"):
        alone(input=tmp_path / "nowhere")


def test_steps_that_are_held_can_neither_change_nor_block_the_writer(tmp_path):
    (episode,) = record(tmp_path / "source", 1)
    head = dataclasses.replace(episode[:1], infos=[{"seen": [1]}])
    with DatasetWriter(tmp_path / "copy", *SPACES) as writer:
        for change in {"infos": [{"x": object()}]}, {"extras": {"a/b": np.ones(1)}}, {"agent_id": object()}:
            with pytest.raises((TypeError, ValueError), match=r"cannot be stored|without a slash"):
                writer.write(dataclasses.replace(head, **change))
        writer.write(head)
        head.infos[0]["seen"].append(2)
        assert writer.write(episode[1:]) == 1
    assert DatasetReader(tmp_path / "copy")[0].infos == [{"seen": [1]}, {}, {}]


def test_a_writer_killed_at_any_point_loses_nothing_that_it_reported(tmp_path):
    episodes = record(tmp_path / "source", 4)
    out = run_script(
        """
        import itertools, os, signal
        from shmvec import DatasetReader, DatasetWriter

        source = DatasetReader("source")
        episodes = list(source)
        for point in itertools.count():  # Each change to the files is followed by an fsync.
            if not (pid := os.fork()):
                calls, fsync = itertools.count(), os.fsync
                def dying(fd):
                    if next(calls) == point:
                        os.kill(os.getpid(), signal.SIGKILL)
                    fsync(fd)
                os.fsync = dying
                writer = DatasetWriter(str(point), source.observation_space, source.action_space)
                for batch in episodes[:1], episodes[1:]:
                    print(point, writer.write(batch), flush=True)
                os._exit(0)
            if os.waitpid(pid, 0)[1] == 0:
                break
        """,
        tmp_path,
    )
    reported = dict(map(int, line.split()) for line in out.splitlines())
    outcomes = set()
    for point in range(max(reported) + 1):
        path = tmp_path / str(point)
        kept = list(DatasetReader(path)) if (path / "data/metadata.json").exists() else []
        outcomes.add(len(kept))
        assert len(kept) >= reported.get(point, 0)
        if kept:
            assert len(list(minari.MinariDataset(path / "data"))) == len(kept)
        with DatasetWriter(path, *SPACES) as writer:
            writer.write(episodes[3])
        assert_same_fragments(DatasetReader(path), [*episodes[: len(kept)], episodes[3]])
        assert len(os.listdir(path / "data/shards")) == {0: 1, 1: 2, 4: 3}[len(kept)]
    assert outcomes == {0, 1, 4}


DAMAGE = {
    "missing": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-20]),
    "changed": lambda file: file.write_bytes(file.read_bytes().replace(b"episode", b"epizode", 1)),
}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    path = tmp_path_factory.mktemp("recorded")
    return path, record(path, 10, action=1)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["metadata.json", "main_data.hdf5", "shards/000000002-*"])
def test_damage_names_the_file(recorded, tmp_path, name, damage):
    shutil.copytree(recorded[0], tmp_path / "copy")
    (file,) = (tmp_path / "copy/data").glob(name)
    DAMAGE[damage](file)
    with pytest.raises(DatasetError, match=re.escape(str(file))) as caught:
        list(DatasetReader(tmp_path / "copy"))
    assert caught.value.path == file


def test_a_changed_count_and_a_newer_version_are_refused(recorded, tmp_path):
    shutil.copytree(recorded[0], tmp_path / "copy")
    file = tmp_path / "copy/data/metadata.json"
    metadata = json.loads(file.read_text())
    for change, message in [
        ({"total_episodes": 9}, "checksum does not match"),
        ({"shmvec": metadata["shmvec"] | {"version": 2}}, "version 2.*upgrade shmvec"),
    ]:
        file.write_text(json.dumps(metadata | change))
        for open_it in DatasetReader, lambda path: DatasetWriter(path, *SPACES):
            with pytest.raises(DatasetError, match=message):
                open_it(tmp_path / "copy")


def test_a_dataset_that_minari_wrote_is_read_and_never_written(tmp_path):
    storage = MinariStorage.new(tmp_path / "data", *SPACES)
    obs, no = np.arange(12.0).reshape(3, 4), [False, False]
    storage.update_episodes([EpisodeBuffer(None, None, None, obs, [4, 5], [1, 2], no, no, {"k": [7, 8, 9]})])
    (episode,) = DatasetReader(tmp_path)
    assert (episode.next_obs.tolist(), episode.infos) == (obs[1:].tolist(), [{"k": 8}, {"k": 9}])
    assert (episode.truncated.tolist(), episode.weights_version) == ([False, True], -1)
    with pytest.raises(DatasetError, match="not written by shmvec"):
        DatasetWriter(tmp_path, *SPACES)
    DAMAGE["cut"](tmp_path / "data/main_data.hdf5")
    with pytest.raises(DatasetError, match=r"main_data\.hdf5 is damaged"):
        DatasetReader(tmp_path)[0]


def test_a_dataset_stands_in_for_envs_shuffled_or_in_order(recorded):
    def episode_order(**options):
        with alone(None, input=recorded[0], fragment_length=5, envs_per_worker=2, **options) as workers:
            assert workers.local_worker().action_spaces == {"default": Counter.action_space}
            fragments = [fragment for _ in range(6) for fragment in workers.sample()]
        assert [len(fragment) for fragment in fragments] == [5] * 12
        whole = Fragment.concat(fragments)
        assert whole.next_obs[:, 2].tolist() == [1, 2, 3] * 20
        return whole.obs[::3, 1].tolist()

    order = episode_order(seed=1)
    assert episode_order(shuffle_input=False) == [*range(10)] * 2
    assert sorted(order[:10]) == sorted(order[10:]) == [*range(10)] and order[:10] != order[10:]
    assert order == episode_order(seed=1) != episode_order(seed=2)
    with alone(
        None, input=[DatasetReader(recorded[0])], fragment_length=5, batch_mode="complete_episodes"
    ) as workers:
        assert workers.sample()[0].t.tolist() == [0, 1, 2] * 2


def test_sources_mix_by_weight_and_only_live_samples_are_written(recorded, tmp_path):
    (own,) = record(tmp_path / "own", 1, action=2)
    mix = {"sampler": 1, recorded[0]: 2, (lambda: own): 4, itertools.repeat([own, own]): 3, iter(()): 0}
    with alone(input=mix, fragment_length=3, output=tmp_path / "out") as workers:
        drawn = collections.Counter((len(s), s[0].actions[0]) for s in (workers.sample() for _ in range(200)))
    assert [drawn[key] for key in ((1, 0), (1, 1), (1, 2), (2, 2))] == pytest.approx([20, 40, 80, 60], abs=15)
    assert len(DatasetReader(tmp_path / "out")) == drawn[1, 0]
    for reader, message in (iter(()), "has run out"), (dict, "must give a Fragment"):
        with alone(input=reader) as workers, pytest.raises((UsageError, TypeError), match=message):
            workers.sample()


def test_each_policy_has_its_own_dataset_whatever_its_id(tmp_path):
    policies = {"../narrow": Constant, 7: Constant}
    options = {"fragment_length": 2, "batch_mode": "complete_episodes"}

    def mapping(agent):
        return 7 if agent == "wide" else "../narrow"

    with WorkerSet(
        Relay, policies, num_workers=1, policy_mapping_fn=mapping, output=tmp_path, **options
    ) as workers:
        sampled = workers.sample()
    assert sorted(os.listdir(tmp_path)) == ["..%2Fnarrow-v0", "7-v0"]
    with alone(None, policies, input=tmp_path, shuffle_input=False, **options) as workers:
        assert_same_fragments([workers.sample()[0] for _ in range(3)], sampled)
