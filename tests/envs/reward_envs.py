"""Envs with vector rewards, and the serial run that they are compared with."""

import os
from copy import deepcopy

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Objectives(gym.Env):
    """It uses one array for all its rewards, which a reset overwrites. Setting `fault` spoils its steps."""

    observation_space = spaces.Box(-1, 1, (2,), np.float64)
    action_space = spaces.Discrete(3)
    reward_space = spaces.Box(-np.inf, np.inf, (3,), np.float64)

    def __init__(self):
        self.reward, self.fault = np.zeros(3), None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.reward[:], self.t, self.last_seed = np.nan, 0, seed
        return self.np_random.uniform(-1, 1, 2), {}

    def step(self, action):
        if self.fault == "exit":
            os._exit(1)
        if self.fault == "raise":
            raise RuntimeError("broken")
        self.t += 1
        self.reward[:] = self.np_random.normal(size=3) * [1, 10, 100] + action
        return self.np_random.uniform(-1, 1, 2), self.reward, self.np_random.random() < 0.2, self.t == 5, {}

    def spoil(self, fault):
        self.fault = fault


class Summed(Objectives):
    """It has the space of its objectives, and returns their sum."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, float(reward.sum()), *rest


class Serial:
    """One env, reset in the step that ends an episode."""

    def __init__(self, make, seed):
        self.env = make()
        self.obs = deepcopy(self.env.reset(seed=seed)[0])

    def step(self, action):
        obs, reward, terminated, truncated, _ = deepcopy(self.env.step(action))
        self.obs = deepcopy(self.env.reset()[0]) if terminated or truncated else obs
        return self.obs, np.asarray(reward, np.float64)[()], terminated, truncated


def row_of(value, index):
    return {key: row_of(part, index) for key, part in value.items()} if type(value) is dict else value[index]


def assert_rollouts_are_serial(rollouts, make, seed):
    """The rollouts follow each other, and the first follows a reset with `seed`."""
    for env in range(rollouts[0].restarted.shape[1]):
        serial, total = Serial(make, seed + env), 0.0
        for rollout in rollouts:
            returns = []
            for t, action in enumerate(rollout.actions[:, env]):
                np.testing.assert_equal(row_of(rollout.obs, (t, env)), serial.obs)
                _, reward, terminated, truncated = serial.step(action)
                np.testing.assert_array_equal(rollout.raw_rewards[t, env], reward, strict=True)
                assert (rollout.terminated[t, env], rollout.truncated[t, env]) == (terminated, truncated)
                total = total + reward
                if terminated or truncated:
                    returns.append(total.tolist())
                    total = 0.0
            assert rollout.episode_returns[rollout.episode_index[1] == env].tolist() == returns
