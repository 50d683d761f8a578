"""Writes a normaliser and datasets to a folder. Run under release 0.1.0, this wrote files_0_1_0/."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import shmvec


class Rover(gym.Env):
    """Keys that are not in alphabetical order, an image that JPEG would change, and infos of many types."""

    observation_space = spaces.Dict(
        [
            ("speed", spaces.Box(-1, 1, (2,))),
            ("camera", spaces.Box(0, 255, (32, 32), np.uint8)),
            ("mode", spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Text(4)])),
        ]
    )
    action_space = spaces.Discrete(2, dtype=np.int32)

    def __init__(self, context=None):
        self.count = 0

    def reset(self, *, seed=None, options=None):
        return self.observe(), {}

    def step(self, action):
        self.count += 1
        info = {"name": "é", "at": (self.count, None), "raw": b"\0", "deep": {1: np.float32([0.1, np.nan])}}
        return self.observe(), self.count / 3, self.count % 3 == 0, False, info

    def observe(self):
        camera = (np.arange(1024).reshape(32, 32) * 37 + self.count).astype(np.uint8)
        speed = np.float32([1, -1]) / np.float32(self.count + 1)
        return {"speed": speed, "camera": camera, "mode": (self.count % 3 - 1, f"n{self.count}")}


def drive(obs):
    return obs["camera"][:, 0, 0] % 2, {"value": obs["speed"][:, 0], "state": obs["speed"]}


def cartpole(context=None):
    return gym.make("CartPole-v1")


def lean(obs):
    return obs[:, 2] > 0


DATASETS = {"rover-v0": (Rover, drive), "cartpole-v0": (cartpole, lean)}


def write(folder):
    """Returns the normaliser, and each dataset's fragment: a whole episode and the start of the next."""
    with shmvec.RolloutCollector([Rover] * 2, 4, normalizer=shmvec.Normalizer(gamma=0.9), num_workers=0) as c:
        c.collect(lambda obs: [0, 1])
        c.normalizer.save(folder / "normalizer.json")
    fragments = {}
    for name, parts in DATASETS.items():
        options = {"num_workers": 0, "seed": 0, "fragment_length": 4, "max_steps": 3}
        with shmvec.WorkerSet(*parts, output=folder / name, **options) as workers:
            (fragments[name],) = workers.sample()
    return c.normalizer, fragments


if __name__ == "__main__":
    write(Path(sys.argv[1]))
