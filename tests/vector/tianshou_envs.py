"""Envs that do not keep to their spaces, as Tianshou allows."""

from collections import OrderedDict

import gymnasium as gym
import numpy as np
from gymnasium import spaces

BOX = spaces.Box(-9, 9, (2,), np.float32)


def vector(rng, size=2, dtype=np.float32):
    return rng.uniform(0, 9, size).astype(dtype)


#: By name: the observation space of env i, and its observation.
OBSERVATIONS = {
    "as declared": (lambda i: BOX, lambda rng, i: vector(rng)),
    "another dtype": (lambda i: BOX, lambda rng, i: vector(rng, dtype=float if i else np.float32)),
    "another shape": (lambda i: BOX, lambda rng, i: vector(rng, rng.integers(2, 4))),
    "unequal spaces": (lambda i: spaces.Box(0, 9, (i + 1,)), lambda rng, i: vector(rng, i + 1)),
    "no space": (lambda i: None, lambda rng, i: vector(rng)),
    "integer": (lambda i: spaces.Discrete(9), lambda rng, i: int(rng.integers(9))),
    "image": (
        lambda i: spaces.Box(0, 9, (200, 200), np.uint8),
        lambda rng, i: vector(rng, (200, 200), np.uint8),
    ),
    "dict": (
        lambda i: spaces.Dict(a=BOX, b=spaces.Dict(c=BOX, d=spaces.Discrete(3)), missing=BOX),
        lambda rng, i: {"b": {"d": i, "c": vector(rng)}, "extra": ["x", None], "a": vector(rng, 2 + i % 2)},
    ),
    "ordered dict": (
        lambda i: spaces.Dict(a=BOX, b=BOX),
        lambda rng, i: OrderedDict(b=vector(rng), a=vector(rng)),
    ),
}


class Loose(gym.Env):
    """Its infos differ in type from env to env, and hold the last action and the keywords of `reset`."""

    action_space = spaces.Discrete(3)

    def __init__(self, index=0, observations="as declared", reward=float):
        space, self.observe = OBSERVATIONS[observations]
        self.index, self.reward = index, reward
        if space(index) is not None:
            self.observation_space = space(index)

    def reset(self, **keywords):
        super().reset(seed=keywords.get("seed"))
        self.t = 0
        return self.observe(self.np_random, self.index), {"keywords": keywords}

    def step(self, action):
        self.t += 1
        info = {"mixed": (1, 2.5, np.float32(3), "four")[self.index % 4], "action": action}
        ended = self.t > 2 + self.index
        return self.observe(self.np_random, self.index), self.reward(self.t), ended, False, info

    def render(self, **keywords):
        return self.index, keywords


def loose(count, **kwargs):
    return [lambda index=index: Loose(index, **kwargs) for index in range(count)]
