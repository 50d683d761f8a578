"""The option `accelerate` and `stats()["accelerated"]`, on the classes that build envs."""

import contextlib
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import shmvec
from shmvec.envs.accelerate.methods import is_fast
from tests.accelerate.test_wrappers import CONTROL, pendulum
from tests.support import assert_same

ACTIONS = np.ones((2, 1), np.float32)
FORKED = {"num_workers": 1, "start_method": "fork"}


class Probe(gym.Wrapper):
    """A user's layer, whose methods run in the worker."""

    def step(self, action):
        if action[0] == 7:
            raise RuntimeError("broken")
        return self.env.step(action)

    def is_accelerated(self):
        return is_fast(self.unwrapped.step)

    def patch_class(self):
        gym.wrappers.NormalizeReward.step = lambda self, action: (np.zeros(3), 5.0, False, False, {})


def probed():
    return Probe(pendulum())


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(
    "build",
    [
        shmvec.Pool,
        shmvec.ShmVectorEnv,
        shmvec.ShmVecEnv,
        shmvec.PlainVecEnv,
        lambda fns, **options: shmvec.Driver(fns, options=options),
        partial(shmvec.RolloutCollector, horizon=2),
        lambda fns, **options: shmvec.EpisodeSampler(fns[0], np.sign, **options),
        lambda fns, **options: shmvec.ParameterEvaluator(fns[0], **options),
    ],
)
def test_stats_list_the_classes(build, accelerate):
    with contextlib.closing(build([pendulum] * 2, accelerate=accelerate, **FORKED)) as envs:
        pass
    assert envs.stats()["accelerated"] == (sorted([*CONTROL, "PendulumEnv"]) if accelerate else [])


def test_the_single_envs_of_a_batched_sync_vector_env_are_accelerated():
    with shmvec.Pool(shmvec.batched(lambda n: gym.vector.SyncVectorEnv([probed] * n), 2), **FORKED) as pool:
        assert pool.call("is_accelerated") == [True, True]


def test_it_is_on_by_default_and_gives_the_results_of_a_serial_run():
    actions = np.random.default_rng(0).normal(0, 2, (70, 2, 1)).astype(np.float32)
    runs = []
    for cls, options in (shmvec.ShmVectorEnv, FORKED), (gym.vector.SyncVectorEnv, {}):
        with contextlib.closing(cls([probed] * 2, **options)) as envs:
            runs.append([envs.reset(seed=0), *(envs.step(action)[:4] for action in actions)])
            assert envs.call("is_accelerated") == (cls is shmvec.ShmVectorEnv,) * 2
    assert_same(*runs)


@pytest.mark.parametrize("accelerate", [True, False])
def test_an_env_in_the_callers_process_is_accelerated_until_it_closes(accelerate):
    env = probed()
    with shmvec.Pool([lambda: env], num_workers=0, accelerate=accelerate) as pool:
        assert env.is_accelerated() == bool(pool.stats()["accelerated"]) == accelerate
    assert not env.is_accelerated()


def test_a_value_that_is_no_bool_is_refused():
    with pytest.raises(TypeError, match="accelerate must be True or False, not 'no'"):
        shmvec.Pool([pendulum], accelerate="no")


@pytest.mark.parametrize("restart", ["env", "worker"])
def test_a_rebuilt_env_is_accelerated(restart):
    with shmvec.Pool([probed] * 2, max_restarts=1, restart=restart, **FORKED) as pool:
        pool.reset(seed=0)
        pool.step(ACTIONS * [[7], [0]])
        assert pool.stats()["restarts"] == 1
        assert list(pool.call("is_accelerated")) == [True, True]


def test_a_method_that_is_set_later_runs_at_the_next_step():
    with shmvec.Pool([pendulum] * 2, **FORKED) as pool:
        pool.reset(seed=0)
        pool.set_attr("step", lambda action: (np.zeros(3), 5.0, False, False, {}))
        assert pool.step(ACTIONS)[1].tolist() == [5, 5]


def test_a_class_that_is_patched_later_runs_at_the_next_step():
    with shmvec.Pool([probed] * 2, **FORKED) as pool:
        pool.reset(seed=0)
        pool.call("patch_class")
        assert pool.step(ACTIONS)[1].tolist() == [5, 5]
        assert list(pool.call("is_accelerated")) == [True, True]


def test_a_call_does_not_cancel_a_reset_that_is_due():
    with shmvec.ShmVectorEnv([partial(gym.make, "Pendulum-v1", max_episode_steps=1)] * 2, **FORKED) as envs:
        envs.reset(seed=0)
        assert envs.step(ACTIONS)[3].all()
        envs.get_attr("state")
        assert not envs.step(ACTIONS)[1].any()


def test_an_env_with_nothing_to_accelerate_loads_no_family():
    class Bare(gym.Env):
        observation_space = action_space = gym.spaces.Discrete(2)

        def modules(self):
            return [name for name in sys.modules if name.startswith(("numba", "shmvec.envs.accelerate."))]

    with shmvec.Pool([Bare], num_workers=1) as pool:
        assert pool.stats()["accelerated"] == []
        assert {name.rpartition(".")[2] for name in pool.call("modules")[0]} == {"known", "methods", "source"}


def test_ppo_learns_the_same_weights():
    from stable_baselines3 import PPO

    def make():
        env = pendulum()
        env.action_space = gym.spaces.Box(-3, 3)  # SB3 refuses the infinite bounds of ClipAction.
        return env

    learnt = []
    for accelerate in True, False:
        with contextlib.closing(shmvec.ShmVecEnv([make] * 2, accelerate=accelerate, **FORKED)) as envs:
            assert bool(envs.stats()["accelerated"]) == accelerate
            model = PPO("MlpPolicy", envs, seed=3, device="cpu", n_steps=32, batch_size=32, n_epochs=2)
            before = model.policy.parameters_to_vector()
            learnt.append(model.learn(128).policy.parameters_to_vector())
    assert (before != learnt[1]).any()
    assert_same(*learnt)
