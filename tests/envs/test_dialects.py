"""Every dialect gives what the same env gives when it is written for Gymnasium."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from dm_env import specs
from gymnasium import spaces

import shmvec
from shmvec.envs.adapters import adapt
from shmvec.envs.foreign import Opaque, as_space
from tests.envs.dialect_envs import Box, DmWalk, Gym21, Gym26, HalfPorted, Modern, OldWrapper, QuietRobot
from tests.support import assert_same

DIALECTS = {
    "gym 0.26": Gym26,
    "gym 0.21": Gym21,
    "wrapped gym 0.26": lambda: OldWrapper(Gym26()),
    "wrapped gym 0.21": lambda: OldWrapper(OldWrapper(Gym21())),
    "half ported": HalfPorted,
    "hand-written": QuietRobot,
    "dm_env": DmWalk,
}
each_dialect = pytest.mark.parametrize("make", DIALECTS.values(), ids=DIALECTS)


def trajectory(envs):
    actions = np.random.default_rng(0).normal(size=(40, envs.num_envs, 2))
    envs.reset(seed=5)
    steps = [(*step[:4], step[4].get("final_obs")) for step in map(envs.step, actions)]
    assert any(step[2].any() for step in steps) and any(step[3].any() for step in steps)
    return steps


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_all_dialects_side_by_side_match_gymnasium_envs(mode):
    with (
        shmvec.ShmVectorEnv([*DIALECTS.values()], autoreset_mode=mode, num_workers=2) as ours,
        shmvec.ShmVectorEnv([Modern] * len(DIALECTS), autoreset_mode=mode, num_workers=0) as reference,
    ):
        assert ours.single_observation_space == Modern.observation_space
        assert_same(trajectory(ours), trajectory(reference))


@each_dialect
def test_attributes_are_those_of_the_env(make):
    with shmvec.ShmVectorEnv([make], num_workers=0) as envs:
        envs.set_attr("scale", 1e6)
        envs.reset(seed=0)
        assert envs.step(np.ones((1, 2)))[1] > 1e5
        assert envs.get_attr("task_name") == ("walk",)
        with pytest.raises(AttributeError, match="'no_such'"):
            envs.get_attr("no_such")


def test_a_new_attribute_lands_on_the_env():
    adapt(env := Gym21()).difficulty = 3
    assert env.difficulty == 3


def test_a_gymnasium_env_gets_no_layer():
    env = gym.make("CartPole-v1")
    assert adapt(env) is env


def test_old_metadata_gives_a_render_mode():
    with shmvec.ShmVectorEnv([Gym21], num_workers=0) as envs:
        assert (envs.render_mode, envs.metadata["render_fps"]) == ("rgb_array", 12)
        assert envs.render() == ("rgb_array",)


def test_an_observation_that_looks_like_a_pair_with_an_info():
    space = spaces.Tuple([spaces.Discrete(3), spaces.Dict(a=spaces.Discrete(3))])
    parts = {"observation_space": space, "action_space": spaces.Discrete(2), "step": print}
    obs = 1, {"a": 2}
    assert adapt(SimpleNamespace(reset=lambda: obs, **parts)).reset() == (obs, {})
    assert adapt(SimpleNamespace(reset=lambda: (obs, {"b": 0}), **parts)).reset() == (obs, {"b": 0})


def test_a_seed_or_options_that_cannot_be_delivered_are_not_dropped_in_silence():
    env = adapt(SimpleNamespace(obs_dim=1, act_dim=1, reset=lambda: [0.0], step=print))
    with pytest.warns(UserWarning, match="the seed is ignored"):
        assert env.reset(seed=1, options={}) == ([0.0], {})
    with pytest.raises(ValueError, match="reset takes none; use set_attr"):
        env.reset(options={"level": 2})


@pytest.mark.filterwarnings("error")
def test_a_restart_does_not_warn_of_a_seed_that_nobody_gave():
    def make():
        return SimpleNamespace(obs_dim=1, act_dim=1, reset=lambda: [0.0], step=lambda _: 1 / 0)

    with shmvec.Pool([make], num_workers=0, max_restarts=1) as pool:
        pool.reset()
        assert pool.step([[0.0]]).infos["restarted"].all()


def test_a_step_of_the_wrong_length_names_the_env():
    def make():
        return SimpleNamespace(obs_dim=1, act_dim=1, reset=lambda: [0.0], step=lambda _: ([0.0], 0, False))

    with shmvec.Pool([make], num_workers=0) as pool, pytest.raises(ValueError, match="returned 3 values"):
        pool.reset()
        pool.step(np.zeros((1, 1)))


class PerAgent:
    def observation_space(self, agent): ...


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        (None, "a NoneType, which lacks reset, step, observation_space, action_space"),
        (SimpleNamespace(reset=print, step=print, obs_dim=3), "lacks act_dim\\."),
        (SimpleNamespace(reset=print, observation_spec=print, action_spec=print), "lacks step\\."),
        (SimpleNamespace(reset=print, step=print, obs_dim=2.5, act_dim=1), "obs_dim must be a positive"),
        (SimpleNamespace(reset=print, step=print, observation_space=4, action_space=2), "is 4, but must be"),
        (gym.Env(), "lacks observation_space, action_space"),
        (Modern, "the class Modern; call it"),
        (gym.vector.SyncVectorEnv([Modern]), "is a vector env"),
        (PerAgent(), "use MultiAgentVecEnv"),
        (SimpleNamespace(step=print, obs_space={}, act_space={}), "use Driver"),
    ],
)
def test_what_fits_no_dialect_is_told_why(thing, message):
    with pytest.raises(TypeError, match=message):
        shmvec.Pool([lambda: thing], num_workers=0)


@pytest.mark.parametrize(
    ("foreign", "native"),
    [
        (Box(0, 255, (2, 2), np.uint8), spaces.Box(0, 255, (2, 2), np.uint8)),
        (SimpleNamespace(n=17), spaces.Discrete(17)),
        (specs.DiscreteArray(4), spaces.Discrete(4, dtype=np.int32)),
        (specs.Array((), np.float32), spaces.Box(-np.inf, np.inf, (), np.float32)),
        (specs.Array((1,), np.uint64), spaces.Box(0, 2**64 - 1, (1,), np.uint64)),
        (specs.Array((2,), bool), spaces.Box(0, 1, (2,), bool)),
        (specs.BoundedArray((2,), float, -1, [1, 2]), spaces.Box(-1, np.array([1.0, 2.0]), (2,), float)),
        ([specs.DiscreteArray(2)], spaces.Tuple([spaces.Discrete(2, dtype=np.int32)])),
    ],
)
def test_spaces_convert(foreign, native):
    assert as_space(foreign, "space") == native


def test_keys_keep_their_order_and_text_passes_through():
    space = as_space({"z": specs.StringArray(()), "a": specs.DiscreteArray(2)}, "space")
    assert list(space) == ["z", "a"]
    assert isinstance(space["z"], Opaque) and space.sample()["z"] == ""


@each_dialect
def test_the_other_entry_points_take_it(make):
    def push(obs):
        return np.full((*obs.shape[:-1], 2), 0.1)

    def results(make):
        with shmvec.RolloutCollector([make], 20, seed=1, num_workers=0) as collector:
            rollout = collector.collect(push)
            yield rollout.obs.copy(), rollout.truncated.copy()
        with shmvec.ShmVecEnv([make], num_workers=0) as envs:
            envs.seed(1)
            obs = envs.reset()
            yield [envs.step(push(obs))[:3] for _ in range(20)]
        with shmvec.EpisodeSampler(make, push, seed=1, num_workers=0) as sampler:
            yield [(episode.obs, episode.truncated) for episode in sampler.sample(3)]

    assert_same([*results(make)], [*results(Modern)])
