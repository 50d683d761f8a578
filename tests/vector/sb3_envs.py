"""Envs for the ShmVecEnv tests. Workers import this module, so it must not import SB3."""

import sys

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support import Counter


class Busy(gym.Env):
    """Nested spaces, changing infos, both kinds of ending, and buffers that it reuses."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (96, 96, 3), np.uint8), cell=spaces.Discrete(9), pos=spaces.Box(-9, 9, (2,))
    )
    action_space = spaces.Dict(push=spaces.Box(-1, 1, (2,)), cell=spaces.Discrete(9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(0, np.zeros(2)), {"start": self.np_random.random(), "options": options}

    def step(self, action):
        draw = self.np_random.random(3)
        info = {"draw": draw, "note": "high"} if draw[0] > 0.5 else {"count": int(10 * draw[0])}
        obs = self._observe(int(action["cell"]), action["push"])
        return obs, float(draw[0]), bool(draw[1] < 0.2), bool(draw[2] < 0.2), info

    def _observe(self, cell, pos):
        image = np.full((96, 96, 3), self.np_random.integers(256), np.uint8)
        return {"image": image, "cell": cell, "pos": pos.astype(np.float32)}


class Paying(Counter):
    """Takes no reset options, and pays whatever `reward` is set to."""

    reward = 0.0

    def reset(self, seed=None):
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.reward, *rest

    def grow(self, by=1):
        self.length += by
        return self.length

    def has_loaded(self, module):
        return module in sys.modules


class Masked(gym.Env):
    """Refuses the actions that its mask forbids. `form` turns the mask into what `action_masks` returns."""

    observation_space = spaces.Box(0, 1, (5,), np.float32)
    action_space = spaces.Discrete(5)
    form = staticmethod(lambda mask: mask)

    def __init__(self):
        self.mask = np.ones(5, bool)
        self.asked = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._deal(), {}

    def step(self, action):
        assert self.mask[action], f"{action} is masked"
        return self._deal(), float(action), self.np_random.random() < 0.2, False, {}

    def action_masks(self):
        self.asked += 1
        return self.form(self.mask)

    def _deal(self):
        self.mask[:] = self.np_random.permutation(5) < 2
        return self.mask.astype(np.float32)


def point_maze():
    import gymnasium_robotics

    gym.register_envs(gymnasium_robotics)
    return gym.make("PointMaze_UMaze-v3", max_episode_steps=10)
