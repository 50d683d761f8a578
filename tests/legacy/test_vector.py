"""ShmVectorEnv and make_vec beside Gymnasium 0.29.1."""

import importlib
import inspect
import pkgutil

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnvWrapper

import shmvec
from tests.support import Counter, assert_same, counters


def assert_runs_alike(ours, serial, steps):
    """Returns how many episodes ended."""
    assert_same(ours.reset(seed=3), serial.reset(seed=3))
    serial.action_space.seed(0)
    ended = 0
    for _ in range(steps):
        actions = serial.action_space.sample()
        result = ours.step(actions)
        assert_same(result, serial.step(actions))
        ended += np.sum(result[2] | result[3])
    return ended


def test_these_are_the_old_versions():
    assert (gym.__version__, np.__version__[:4]) == ("0.29.1", "1.26")


def test_every_module_imports_unless_it_needs_an_extra():
    extras = {"h5py", "matplotlib", "minari", "pettingzoo", "ray", "stable_baselines3", "tianshou", "torch"}
    imported = []
    for module in pkgutil.walk_packages(shmvec.__path__, "shmvec."):
        if module.name != "shmvec.__main__":
            try:
                imported.append(importlib.import_module(module.name).__name__)
            except ImportError as error:
                assert {error.name, getattr(error.__cause__, "name", None)} & extras, (
                    f"{module.name}: {error}"
                )
    assert "shmvec.cli.main" in imported


def test_the_constructor_starts_as_the_original_does():
    theirs = inspect.signature(AsyncVectorEnv).parameters.values()
    ours = list(inspect.signature(shmvec.ShmVectorEnv).parameters.values())[: len(theirs)]
    assert [(p.name, p.default, p.kind) for p in ours] == [(p.name, p.default, p.kind) for p in theirs]


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", "Taxi-v3"])
def test_make_vec_matches_a_serial_run(env_id):
    serial = SyncVectorEnv([lambda: gym.make(env_id, max_episode_steps=20)] * 3)
    with shmvec.make_vec(env_id, 3, max_episode_steps=20, vector_kwargs={"num_workers": 2}) as envs:
        assert isinstance(envs, gym.vector.VectorEnv) and envs.is_vector_env
        assert repr(envs) == f"ShmVectorEnv({env_id}, 3)"
        assert (envs.observation_space, envs.action_space) == (serial.observation_space, serial.action_space)
        assert assert_runs_alike(envs, serial, 50) >= 6


def test_only_numbers_are_merged_in_infos():
    def info(env):
        shared = {"n": env.t, "x": np.float32(env.t), "flag": np.bool_(True), "name": "a", "empty": {}}
        return shared | (
            {"nested": {"t": env.t}, "array": np.arange(3) * env.t} if env.index or env.t % 2 else {}
        )

    fns = [lambda index=index: Counter(index, 3 + index, info) for index in range(3)]
    with shmvec.ShmVectorEnv(fns, num_workers=0) as envs:
        assert assert_runs_alike(envs, SyncVectorEnv(fns), 12) == 4 + 3 + 2


def test_a_cleanrl_loop_finds_its_episodes():
    fns = [lambda: gym.wrappers.RecordEpisodeStatistics(Counter(length=2)), Counter]
    with shmvec.ShmVectorEnv(fns, num_workers=0) as envs:
        envs.reset()
        assert "final_info" not in envs.step([0, 0])[4]
        obs, *_, infos = envs.step([7, 7])
    assert [info and info["episode"]["r"].tolist() for info in infos["final_info"]] == [[3.0], None]
    assert infos["final_observation"][0].tolist() == [0, 0, 2, 7]
    assert obs[0].tolist() == [0, 1, 0, -1]


@pytest.mark.parametrize(
    "wrap",
    [
        VectorEnvWrapper,
        gym.wrappers.NormalizeObservation,
        gym.wrappers.NormalizeReward,
        gym.wrappers.VectorListInfo,
    ],
)
@pytest.mark.filterwarnings("ignore:.*to get variables from other wrappers")
def test_the_old_wrappers_take_it(wrap):
    with shmvec.ShmVectorEnv(counters(2), num_workers=0) as envs:
        assert assert_runs_alike(wrap(envs), wrap(SyncVectorEnv(counters(2))), 11) == 4


def test_set_attr_writes_to_the_outermost_wrapper():
    with shmvec.ShmVectorEnv([lambda: gym.Wrapper(Counter(length=5))], num_workers=0) as envs:
        envs.set_attr("length", 9)
        assert envs.get_attr("length") == (9,)
        assert envs.get_attr("unwrapped")[0].length == 5


def test_given_spaces_must_be_those_of_the_envs():
    with shmvec.ShmVectorEnv(
        counters(2), Counter.observation_space, Counter.action_space, num_workers=0
    ) as envs:
        assert envs.single_action_space == Counter.action_space
    with pytest.raises(
        RuntimeError, match=r"action_space is Discrete\(2\), but the envs have Discrete\(1000\)"
    ):
        shmvec.ShmVectorEnv(counters(2), None, gym.spaces.Discrete(2), num_workers=1)


def test_newer_autoreset_modes_are_there_by_keyword():
    with shmvec.ShmVectorEnv(counters(1, length=1), autoreset_mode="NextStep", num_workers=0) as envs:
        envs.reset()
        assert [envs.step([4])[0][0].tolist() for _ in range(2)] == [[0, 0, 1, 4], [0, 1, 0, -1]]


def test_differing_spaces_say_what_to_pass():
    with pytest.raises(ValueError, match="pass the pair"):
        shmvec.ShmVectorEnv(counters(2), observation_mode="different")
