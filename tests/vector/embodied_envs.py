"""Envs in embodied's dialect."""

import elements
import numpy as np


class Corridor:
    """Odd envs end for good, even ones at a time limit. It reuses its image, and pops `reset`."""

    def __init__(self, index=0, extras=lambda env: {}):
        self.index, self.extras = index, extras
        self.image = np.zeros((64, 64, 3), np.uint8)
        self.t = None

    @property
    def obs_space(self):
        flags = dict.fromkeys(("is_first", "is_last", "is_terminal"), elements.Space(bool))
        return flags | {
            "image": elements.Space(np.uint8, (64, 64, 3)),
            "echo": elements.Space(np.float32, (2,)),
            "text": elements.Space(str),
            "reward": elements.Space(np.float32),
            "log/map": elements.Space(np.int32, (2,)),
            "log/t": elements.Space(np.int64),
        }

    @property
    def act_space(self):
        return {
            "reset": elements.Space(bool),
            "move": elements.Space(np.float32, (2,), -1, 1),
            "button": elements.Space(np.int32, (), 0, 5),
        }

    def step(self, action):
        self.t = 0 if action.pop("reset") else self.t + 1
        self.image[:] = 10 * self.index + self.t
        last = self.t == 2 + self.index
        return {
            "image": self.image,
            "echo": np.float32(action["move"]),
            "text": ",".join(sorted(action)) + "!" * self.t,
            "reward": np.float32(action.get("button", -1) + action.get("bonus", 0)),
            "is_first": self.t == 0,
            "is_last": last,
            "is_terminal": last and self.index % 2 == 1,
            "log/map": np.array([self.index, self.t], np.int32),
            "log/t": self.t,
            "log/half": self.t and self.t / 2,
        } | self.extras(self)


class Wrapped:
    """As embodied's wrappers do, it raises ValueError for a name that it cannot find."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        if not hasattr(self.env, name):
            raise ValueError(name)
        return getattr(self.env, name)
