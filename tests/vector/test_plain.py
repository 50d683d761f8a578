"""PlainVecEnv against the same envs stepped one by one."""

import os
import signal
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import shmvec
from tests.envs.dialect_envs import DmWalk, Gym21, Modern, QuietRobot, Robot
from tests.support import assert_same


def serial_step(envs, actions):
    rows, final = [], {}
    for index, (env, action) in enumerate(zip(envs, actions, strict=True)):
        obs, reward, terminated, truncated, _ = env.step(action)
        if truncated and not terminated:
            final[index] = obs.copy()
        rows.append((env.reset() if terminated or truncated else obs, reward, terminated, truncated))
    return *(np.array(column) for column in zip(*rows, strict=True)), final


@pytest.mark.parametrize("num_workers", [0, 2])
def test_it_matches_a_serial_run(num_workers):
    fns = [partial(Robot, seed) for seed in range(5)]
    serial = [make() for make in fns]
    actions = np.random.default_rng(0).normal(size=(200, 5, 2)) / 4
    with shmvec.PlainVecEnv(fns, num_workers=num_workers) as envs:
        assert (envs.n, envs.obs_dim, envs.act_dim, len(envs.worker_pids)) == (5, 3, 2, num_workers)
        assert_same(envs.reset(), np.array([env.reset() for env in serial]))
        kept = [envs.step(batch) for batch in actions]
    assert_same(kept, [serial_step(serial, batch) for batch in actions])
    endings = {pair for step in kept for pair in zip(step[2].tolist(), step[3].tolist(), strict=True)}
    assert len(endings) == 4


def test_every_dialect_is_seeded_and_stepped():
    with shmvec.PlainVecEnv([QuietRobot, Modern, Gym21, DmWalk], num_workers=0) as envs:
        serial = [QuietRobot(7 + index) for index in range(4)]
        assert_same(envs.reset(seed=7), np.array([env.reset() for env in serial]))
        for actions in np.zeros((30, 4, 2)):
            assert_same(envs.step(actions), serial_step(serial, actions))


def test_set_attr_holds_from_the_next_step_and_across_a_restart():
    with shmvec.PlainVecEnv([Robot] * 2, num_workers=1, max_restarts=1, start_method="fork") as envs:
        assert envs.get_attr("task_name") == ["walk", "walk"]
        envs.reset()
        envs.set_attr("scale", 1e6)
        assert (envs.step(np.ones((2, 2)))[1] > 1e5).all()
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        obs, _, terminated, truncated, final = envs.step(np.ones((2, 2)))
        assert truncated.all() and not terminated.any()
        assert_same(final, dict(enumerate(obs)))
        assert envs.get_attr("scale") == [1e6, 1e6]


def test_calls_and_attributes_can_reach_some_envs():
    with shmvec.PlainVecEnv([Robot] * 3, num_workers=0) as envs:
        envs.set_attr("scale", 7.0, env_ids=[2, 0])
        assert envs.get_attr("scale") == [7.0, Robot().scale, 7.0]
        envs.call("__setattr__", "scale", 9.0, env_ids=1)
        assert envs.get_attr("scale", [1, 2]) == [9.0, 7.0]


def test_lists_and_float32_become_float64():
    class Loose(Robot):
        def reset(self):
            return [1, 2, 3]

        def step(self, action):
            return np.full(3, 0.5, np.float32), 1, 0, 1, None

    with shmvec.PlainVecEnv([Loose], num_workers=0) as envs:
        envs.reset()
        flags = np.array([False]), np.array([True])
        expected = np.array([[1.0, 2, 3]]), np.ones(1), *flags, {0: np.full(3, 0.5)}
        assert_same(envs.step([[0, 0]]), expected)


def test_other_spaces_are_flattened():
    make = partial(gym.make, "FrozenLake-v1", is_slippery=False, max_episode_steps=1)
    with shmvec.PlainVecEnv([make], num_workers=0) as envs:
        assert (envs.obs_dim, envs.act_dim) == (16, 1)
        assert_same(envs.reset(), np.eye(16)[:1])
        assert_same(envs.step([2])[4], {0: np.eye(16)[1]})


def test_wrong_actions_are_refused_before_any_env_steps():
    with shmvec.PlainVecEnv([Robot] * 2, num_workers=0) as envs:
        envs.reset()
        with pytest.raises(ValueError, match=r"has shape \(2, 3\), but its space needs a batch of \(2, 2\)"):
            envs.step(np.zeros((2, 3)))
        assert [state[2] for state in envs.get_attr("state")] == [0, 0]


def test_a_wrong_dimension_names_the_env():
    wider = type("Wider", (Robot,), {"obs_dim": 4})
    with pytest.raises(shmvec.ShmvecError, match="env 1 has the observation space"):
        shmvec.PlainVecEnv([Robot, wider], num_workers=0)
    message = r"env 0.*has shape \(3,\), but its space says \(4,\)"
    with shmvec.PlainVecEnv([wider], num_workers=0) as envs, pytest.raises(ValueError, match=message):
        envs.reset()


@pytest.mark.parametrize(
    ("name", "space", "message"),
    [
        ("action_space", gym.spaces.Dict(a=gym.spaces.Discrete(2)), "actions that are one array"),
        ("observation_space", gym.spaces.Sequence(gym.spaces.Discrete(2)), "does not flatten"),
    ],
)
def test_spaces_that_are_no_vectors_are_refused(name, space, message):
    with pytest.raises(ValueError, match=message):
        shmvec.PlainVecEnv([type("Odd", (Modern,), {name: space})], num_workers=0)


def test_any_action_space_takes_rows_of_act_dim():
    with shmvec.PlainVecEnv([partial(gym.make, "FrozenLake-v1", is_slippery=False)], num_workers=0) as envs:
        envs.reset()
        assert_same(envs.step(np.full((envs.n, envs.act_dim), 2))[0], np.eye(16)[1:2])


def test_a_new_attribute_does_not_land_on_a_simulator_that_the_env_calls_env():
    class Rig(Robot):
        def __init__(self):
            super().__init__()
            self.env = Robot()

        def reset(self):
            return np.full(3, getattr(self, "command", 0))

    with shmvec.PlainVecEnv([Rig], num_workers=0) as envs:
        envs.set_attr("command", 2)
        assert envs.reset().tolist() == [[2, 2, 2]]


class Mirror:
    """Observes its last action."""

    def __init__(self, size):
        self.obs_dim = self.act_dim = size

    def reset(self):
        return np.zeros(self.obs_dim)

    def step(self, action):
        assert action.shape == (self.act_dim,)
        return action, 0.0, False, False, {}


@pytest.mark.parametrize(("count", "size"), [(3, 2), (3, 1), (1, 3)])
def test_actions_may_be_one_flat_array(count, size):
    flat = np.arange(float(count * size))
    with shmvec.PlainVecEnv([partial(Mirror, size)] * count, num_workers=0) as envs:
        envs.reset()
        for actions in flat, flat.tolist(), flat.reshape(count, size):
            assert_same(envs.step(actions)[0], flat.reshape(count, size))
        with pytest.raises(ValueError, match=r"has 7 entries"):
            envs.step(np.zeros(7))
