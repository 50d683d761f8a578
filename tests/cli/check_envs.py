"""Envs with one planted defect each."""

import functools
import itertools
import os
import threading
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shmvec


class Sound(gym.Env):
    observation_space = spaces.Box(0, 1, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        return self.observe(), self.reward(), self.t == 20, False, self.info()

    def observe(self):
        return self.np_random.random(2, np.float32)

    def reward(self):
        return 1.0

    def info(self):
        return {"t": self.t, "pose": {"xy": np.zeros(2)}}


class OutOfBounds(Sound):
    def observe(self):
        return np.array([0, self.t / 10], np.float32)


class GlobalRandom(Sound):
    def reward(self):
        return np.random.random()


class ProcessDependent(Sound):
    def reward(self):
        return float(os.getpid())


class ClassCounter(Sound):
    steps = 0

    def reset(self, **kwargs):
        ClassCounter.steps = 0
        return super().reset(**kwargs)

    def reward(self):
        ClassCounter.steps += 1
        return float(ClassCounter.steps)


class SharedBuffer(Sound):
    buffer = np.zeros(2, np.float32)

    def observe(self):
        self.buffer[:] = super().observe()
        return self.buffer


class Sluggish(Sound):
    """Has only warnings: text, a string in its info, a slow reset, and state that outlives a seed."""

    observation_space = spaces.Dict(xy=Sound.observation_space, mission=spaces.Text(9))
    resets = 0

    def __init__(self, lock):
        self.lock = lock

    def reset(self, **kwargs):
        time.sleep(0.03)
        self.resets += self.resets < 2
        return super().reset(**kwargs)

    def observe(self):
        return {"xy": super().observe(), "mission": "go"}

    def reward(self):
        return float(self.resets)

    def info(self):
        return {"pose": {"room": "hall"}}


class NoSuperReset(Sound):
    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(), {}

    def observe(self):
        return np.zeros(2, np.float32)


class Raises(Sound):
    def reward(self):
        return 1 / (self.t - 7)


class Crashes(Sound):
    def reward(self):
        os._exit(3)


class Hangs(Sound):
    def reward(self):
        time.sleep(600)


class Plodding(Sound):
    def reward(self):
        time.sleep(0.002)
        return super().reward()


class Unsaved(Sound):
    def __init__(self):
        self.rewards = (float(count % 20) for count in itertools.count())


class Forgetful(Sound):
    """Its own state leaves out the step count."""

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        self.t = -1


class ByIndex(Sound):
    def __init__(self):
        self.index = shmvec.env_index()

    def reward(self):
        return float(self.index)


class VectorReward(Sound):
    reward_space = spaces.Box(-1, 1, (2,))

    def reward(self):
        return np.array([1.0, -1.0])


def unequal():
    return [Sound, Sound, functools.partial(gym.make, "CartPole-v1")]


class OldGym:
    observation_space, action_space = Sound.observation_space, Sound.action_space

    def seed(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        return self.rng.random(2, np.float32)

    def step(self, action):
        return self.reset(), 0.0, bool(action), {}


unpicklable = functools.partial(Sluggish, threading.Lock())
singleton = functools.cache(Sound)
not_an_env = dict
