"""The envs that the tests serve. Every supported version of Gymnasium and numpy can import them."""

import collections
import dataclasses
import enum
import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

Contact = collections.namedtuple("Contact", "body force")


class Weather(enum.Enum):
    DRY = 1
    WET = 2


@dataclasses.dataclass
class Tuning:
    gain: float
    taps: tuple


class Jammed(Exception):
    def __init__(self, axle):
        super().__init__(f"axle {axle} is jammed")
        self.axle = axle


class Handle:
    def __repr__(self):
        return "<a handle>"


class Walk(gym.Env):
    """Random, with an image large enough to be leased, and infos on and off the fast path.

    Files in $WALK_FOLDER steer how it is built, and record how it ends.
    """

    metadata = {"render_modes": [], "renderer": Handle()}
    action_space = spaces.Discrete(5, start=-2)

    def __init__(self):
        self.observation_space = spaces.Dict(
            [
                ("position", spaces.Box(-np.inf, np.inf, (2,), np.float32)),
                ("image", spaces.Box(0, 255, (96, 96), np.uint8)),
                ("note", spaces.Text(8, charset="0123456789")),
            ]
        )
        self.pause, self.trouble, self.weather = 0.0, None, Weather.DRY
        self.folder = Path(os.environ.get("WALK_FOLDER", "/nonexistent"))
        while (self.folder / "hold").exists():
            time.sleep(0.01)
        if (self.folder / "unbuildable").exists():
            raise ConnectionRefusedError(111, "no licence is free")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options == {"trouble": True}:
            raise ValueError("the level will not load")
        self.t, self.position = 0, self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self._observe(), {"level": f"level {self.np_random.integers(9)}"}

    def step(self, action):
        time.sleep(self.pause) if self.pause else None
        trouble, self.trouble = self.trouble, None
        if trouble == "crash":
            os._exit(7)
        if trouble == "hang":
            (self.folder / "hanging").touch()
            time.sleep(600)
        if trouble == "raise":
            raise KeyError("no such gear")
        self.t += 1
        self.position = self.position + np.float32(int(action) * self.np_random.random())
        info = {"t": self.t, "speed": np.float32(action), "seen": {"near": self.position[:1].copy()}}
        if self.t % 3 == 0:
            info["log"] = ["a", self.t, np.arange(2, dtype=np.int16)]
        return self._observe(), float(self.position[0]), self.np_random.random() < 0.1, self.t >= 12, info

    def _observe(self):
        image = np.full((96, 96), self.np_random.integers(256), np.uint8)
        return {"position": self.position, "image": image, "note": str(self.t)}

    def echo(self, value):
        return value

    def oddities(self):
        return {"contact": Contact("foot", np.float32(2)), "tuning": Tuning(0.5, (1, 2)), "handle": Handle()}

    def versions(self):
        return gym.__version__, np.__version__

    def fail(self, how):
        if how == "jam":
            raise Jammed(3)
        open("/nonexistent/track.xml").close()

    def close(self):
        if self.folder.exists():
            with open(self.folder / "closed", "a") as file:
                file.write("x")


class Masked(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("CartPole-v1"))

    def action_masks(self):
        return np.asarray(self.unwrapped.state[:2]) > 0


class Mission(gym.Space):
    def contains(self, x):
        return isinstance(x, str)

    def __repr__(self):
        return "Mission(fetch)"


def every_space():
    """One of each kind that Gymnasium 0.29 has."""
    small = spaces.Box(np.array([-1.0, 0]), np.array([1, np.inf]), dtype=np.float64)
    return [
        small,
        spaces.Box(0, 255, (2, 3), np.uint8),
        spaces.Box(-np.inf, np.inf, (2,), np.int32),
        spaces.Box(0, 1, (), np.float32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [4, 5]], np.int32, start=[[0, 1], [2, 3]]),
        spaces.MultiBinary(3),
        spaces.MultiBinary([2, 2]),
        spaces.Text(5, min_length=2, charset="zyx"),
        spaces.Dict([("z", small), ("a", spaces.Tuple([spaces.Discrete(2), small]))]),
        spaces.Sequence(small, stack=True),
        spaces.Graph(small, spaces.Discrete(2)),
        spaces.Graph(small, None),
    ]


def every_value():
    return [
        *(
            None,
            True,
            -3,
            1 << 63,
            -(1 << 200),
            0.1,
            float("inf"),
            1 + 2j,
            "é\ud800",
            b"\0\xff",
            bytearray(2),
        ),
        *([], (), {1, 2}, frozenset("a"), range(1, 9, 2), slice(None, 3), Path("/a b")),
        {(1, "a"): [{"list": ["tuple"]}], 2: None},
        collections.OrderedDict(b=1, a=2),
        collections.deque([1], 4),
        *(np.float32(0.1), np.float64(1), np.uint64(2**64 - 1), np.bool_(True), np.str_("ab"), np.str_("")),
        np.arange(12, dtype=np.int16).reshape(3, 4).T[::2],
        np.array(2.5),
        np.zeros((0, 3), np.float16),
        np.array(["a", "bcd"]),
        np.array([1, 2], ">u4"),
        np.array(["2020-01-01"], "datetime64[D]"),
        np.array([(1, [2.0, 3.0])], [("a", "i1"), ("b", "f4", (2,))]),
        np.array([[None, "a"], [{}, 1]], object),
        np.dtype("f4"),
        spaces.GraphInstance(np.ones((2, 1)), None, None),
    ]


class Museum(Walk):
    """Has every space and value, built by the libraries of the process that it is in."""

    def __init__(self):
        super().__init__()
        self.exhibits = every_space(), every_value(), Mission()


def clipped_pendulum():
    return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))
