"""What users pickled with release 0.1.0 loads whole."""

import dataclasses
import pickle
from pathlib import Path

import numpy as np
import pytest

import shmvec
from tests.released.objects import Linear, cartpole, make_objects
from tests.support import assert_same, run_script

PICKLE = Path(__file__).with_name("objects_0_1_0.pickle")


@pytest.fixture(scope="module")
def old():
    return pickle.loads(PICKLE.read_bytes())


def contents(value):
    """Its class and every field, as nested plain containers."""
    if isinstance(value, list):
        return [*map(contents, value)]
    if dataclasses.is_dataclass(value):
        return type(value), {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, shmvec.Normalizer):
        return sorted(vars(value)), value.state_dict()
    if isinstance(value, shmvec.EnvContext):
        return dict(value), vars(value)
    return (type(value), value._asdict()) if isinstance(value, tuple) else value


def test_each_object_equals_the_one_that_the_same_program_makes_now(old):
    new = make_objects()
    assert old.keys() == new.keys()
    unrecorded = dict.fromkeys(["is_first", "next_infos", "_last_infos"])
    new["rollout"] = dataclasses.replace(new["rollout"], **unrecorded)
    assert old["rollout"].episode_infos is None
    assert old["rollout"].padded_final_obs().shape == (3, 2, 4)
    for name in old.keys() - {"policy"}:
        assert_same(contents(old[name]), contents(new[name]))
    assert [old["policy"](np.float32(obs)) for obs in ([0, 1], [1, 0])] == [0, 1]


def test_a_set_takes_saved_weights_and_filters(old):
    (policy := Linear()).theta[:] = 0
    with shmvec.WorkerSet(cartpole, policy, num_workers=0, observation_filter="mean_std") as workers:
        workers.local_worker().set_weights(old["weights"])
        workers.set_filters(old["filters"])
        assert_same((policy.theta, workers.get_filters()), (Linear().theta, old["filters"]))


def test_compiled_envs_go_on():
    """The file holds built-in envs by their ids, each after `reset(seed=0)`."""
    envs = pickle.loads((PICKLE.parent / "files_0_1_0/compiled_envs.pickle").read_bytes())
    assert len(envs) == 2
    for env_id, env in envs.items():
        (new := shmvec.CompiledEnv.builtin(env_id)()).reset(seed=0)
        action = np.ones_like(new.action_space.sample())
        assert_same((env.step(action), env.reset()), (new.step(action), new.reset()))


def test_they_load_in_a_process_that_has_imported_nothing(tmp_path):
    source = f"""
        import pickle

        print(len(pickle.load(open({str(PICKLE)!r}, "rb"))))
        print(pickle.loads(b"cshmvec.collect.datasets.reader\\nDatasetReader\\n.").__module__)
    """
    assert run_script(source, tmp_path) == "12\nshmvec.datasets.reader\n"
