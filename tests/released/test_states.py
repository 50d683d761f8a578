"""The states and the normaliser that release 0.2.0 saved load whole. Never write these files again."""

import lzma
import pickle
from pathlib import Path

import pytest

import shmvec
from tests.released.states import ENVS, collect, new_collector, play, running
from tests.support import assert_same

OLD = Path(__file__).with_name("files_0_2_0")


@pytest.fixture(scope="module")
def states():
    return pickle.loads(lzma.decompress((OLD / "states.pickle.xz").read_bytes()))


@pytest.mark.parametrize("name", ENVS)
def test_envs_go_on_as_if_they_had_never_stopped(name, states):
    with running(name) as unbroken, shmvec.ShmVectorEnv(ENVS[name], num_workers=1) as envs:
        envs.load_state_dict(states[name])
        got, want = play(envs), play(unbroken)
    if name == "Hopper-v5":  # The last bits of its first steps depend on the machine that saved it.
        for one, other in zip(got, want, strict=True):
            assert one[0] == pytest.approx(other[0]) and one[1] == pytest.approx(other[1])
    else:
        assert_same(got, want)


def test_a_collector_goes_on_with_its_normaliser(states):
    with new_collector() as unbroken, new_collector() as collector:
        collect(unbroken)
        saved = shmvec.Normalizer.load(OLD / "normalizer.json")
        assert saved.state_dict() == unbroken.normalizer.state_dict()
        collector.load_state_dict(states["collector"])
        got, want = collect(collector), collect(unbroken)
    assert_same((got.obs, got.rewards, got.episode_returns), (want.obs, want.rewards, want.episode_returns))
