"""One random walk, written in each dialect. It ends when it strays, and is cut after six steps."""

from typing import NamedTuple

import gymnasium
import numpy as np


class Box(NamedTuple):
    """A space as crafter has it when gym is not installed."""

    low: float
    high: float
    shape: tuple
    dtype: type


class Walk:
    def __init__(self, seed=0):
        self.rng = np.random.RandomState(seed)
        self.scale, self.task_name = 1.0, "walk"
        self.state = np.zeros(3)  # Reused, as in most hand-written envs.

    def begin(self, seed=None):
        if seed is not None:
            self.rng.seed(seed)
        self.state[:] = [*self.rng.normal(size=2), 0]
        return self.state

    def move(self, action):
        self.state += [*(self.scale * action + self.rng.normal(size=2)), 1]
        return self.state, float(self.state[0]), bool(abs(self.state[0]) > 2.5), bool(self.state[2] == 6)


class Modern(Walk, gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,), np.float64)
    action_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        return self.begin(seed), {}

    def step(self, action):
        obs, reward, terminated, truncated = self.move(action)
        return obs, reward, terminated, truncated and not terminated, {}


class Gym26(Walk):
    observation_space = Box(-np.inf, np.inf, (3,), np.float64)
    action_space = Box(-np.inf, np.inf, (2,), np.float64)
    reset, step = Modern.reset, Modern.step


class Gym21(Walk):
    observation_space, action_space = Gym26.observation_space, Gym26.action_space
    metadata = {"render.modes": ["human", "rgb_array"], "video.frames_per_second": 12}

    def seed(self, seed=None):
        self.rng.seed(seed)

    def reset(self):
        return self.begin()

    def step(self, action):
        obs, reward, terminated, truncated = self.move(action)
        info = {"TimeLimit.truncated": not terminated} if truncated else {}
        return obs, reward, terminated or truncated, info

    def render(self, mode="human"):
        return mode


class HalfPorted(Gym21, gymnasium.Env):
    """The import was changed, and the methods were not."""

    observation_space, action_space = Modern.observation_space, Modern.action_space


class OldWrapper:
    """Like gym's, it hides the signature of `reset` and forwards every other name."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **kwargs):
        return self.env.reset(**kwargs)


class Robot(Walk):
    obs_dim, act_dim = 3, 2

    def seed(self, seed):
        self.rng.seed(seed)

    def reset(self):
        return self.begin()

    def step(self, action):
        return *self.move(action), {"handle": (x for x in ())}  # Cannot be pickled.


class QuietRobot(Robot):
    step = Modern.step


class DmWalk(Walk):
    def __init__(self, seed=0):
        import dm_env

        super().__init__(seed)
        self.dm_env, self.random_state = dm_env, self.rng

    def observation_spec(self):
        return self.dm_env.specs.Array((3,), np.float64)

    def action_spec(self):
        return self.dm_env.specs.Array((2,), np.float64)

    def reset(self):
        return self.dm_env.restart(self.begin())

    def step(self, action):
        obs, reward, terminated, truncated = self.move(action)
        if terminated:
            return self.dm_env.termination(reward, obs)
        return (self.dm_env.truncation if truncated else self.dm_env.transition)(reward, obs)
