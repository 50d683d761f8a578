"""Envs and policies for the tests of the sampler and the evaluator. Workers import this, so no torch."""

import os
import random
import signal
import threading
import time
from dataclasses import astuple
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests.support import assert_same

GAIN = np.zeros(1)
LOCK = threading.Lock()
#: For tests that are not about how code reaches a worker: a fork starts ten times as fast.
FORK = {"start_method": "fork"}


class Dice(gym.Env):
    """Observes a draw from each source of randomness, in a buffer that it reuses, and pays 3 x the action."""

    def __init__(self, action_space=None, length=None, on_step=None):
        self.observation_space = spaces.Box(0, 1, (4,), np.float64)
        self.action_space = spaces.Discrete(1000) if action_space is None else action_space
        self.length, self.on_step = length, on_step
        self.buffer, self.info = np.zeros(4), {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.length or self.np_random.integers(1, 9)
        self.info.update(seed=seed)
        self.info["context"] = self._observe().copy()
        return self.buffer, {}

    def step(self, action):
        self.left -= 1
        if self.on_step:
            self.on_step(self, action)
        self.info["action"] = np.copy(action)
        reward = 3 * np.sum(action, dtype=np.float64)
        if isinstance(action, np.ndarray):
            action[...] = 0
        return self._observe(), reward, self.left == 0, False, self.info

    def _observe(self):
        draws = self.np_random.random(), np.random.random(), random.random()
        self.buffer[:] = *draws, self.observation_space.np_random.random()
        return self.buffer


def dice(*args, **kwargs):
    return lambda: Dice(*args, **kwargs)


def vectors(size=3):
    return spaces.Box(-np.inf, np.inf, (size,), np.float32)


class Nested(gym.Env):
    observation_space = spaces.Dict(
        {"pair": spaces.Tuple((spaces.Discrete(9), spaces.Box(0, 9, (2,)))), "text": spaces.Text(5)}
    )
    action_space = spaces.Dict({"keys": spaces.MultiBinary(2), "move": spaces.Discrete(3, start=-1)})

    def reset(self, *, seed=None, options=None):
        self.t, self.buffer = 0, np.zeros(2)
        return self._observe(), {}

    def step(self, action):
        self.t += 1
        return self._observe(), action["move"], False, self.t == 3, {}

    def _observe(self):
        self.buffer[:] = self.t
        return {"text": "a" * (self.t + 1), "pair": (self.t, self.buffer)}


def reads_global(obs):
    with LOCK:
        return int(GAIN[0])


class ReadsGlobal:
    offset = np.zeros(1)

    @property
    def gain(self):
        return GAIN[0]

    def __call__(self, obs):
        return int(self.gain + self.offset[0])


class Restless:
    """Counts its calls, and draws from every kind of generator."""

    def __init__(self):
        self.calls, self.space = 0, spaces.Discrete(100)
        self.generators = (
            np.random.default_rng(0),
            np.random.RandomState(0),
            random.Random(0),
            np.random,
            random,
        )

    def __call__(self, obs):
        self.calls += 1
        return [self.calls, self.space.sample(), *(generator.random() for generator in self.generators)]


def first_time(path):
    """True for one caller alone, in any process."""
    try:
        Path(path).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def die_once(path):
    def on_step(env, action):
        if first_time(path):
            os.kill(os.getpid(), signal.SIGKILL)

    return on_step


def hang_once(path):
    def on_step(env, action):
        if first_time(path):
            time.sleep(600)

    return on_step


def assert_same_episodes(got, want):
    assert_same([astuple(episode) for episode in got], [astuple(episode) for episode in want])


class Flat:
    """Keeps its weights in one vector, and acts through views of it."""

    def __init__(self):
        flat = np.zeros(3)
        self.first, self.flat, self.rest = flat[:1], flat, flat[:0:-1]

    def __call__(self, obs):
        return np.concatenate([self.first, self.rest])


class FlatWithSetter(Flat):
    def get_weights(self):
        return self.flat.copy()

    def set_weights(self, weights):
        self.flat[:] = weights
