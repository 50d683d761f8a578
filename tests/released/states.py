"""Saves running envs and a normaliser to a folder. Run under release 0.2.0, this wrote files_0_2_0/."""

import functools
import lzma
import pickle
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import shmvec
from tests.released.files import Rover


def wrapped(name):
    env = gym.make(name, max_episode_steps=7)
    vars(env.unwrapped).pop("fullpath", None)  # Or the file would say where MuJoCo's model was installed.
    return gym.wrappers.NormalizeReward(gym.wrappers.RecordEpisodeStatistics(env))


ENVS = {
    name: [functools.partial(wrapped, f"{module}:{name}")]
    for module, name in [
        ("gymnasium", "Taxi-v4"),
        ("gymnasium", "Hopper-v5"),
        ("ale_py", "ALE/Pong-v5"),
        ("minigrid", "MiniGrid-DoorKey-5x5-v0"),
    ]
}


def play(envs):
    """Ten steps, in which an episode ends."""
    envs.action_space.seed(0)
    return [envs.step(envs.action_space.sample())[:4] for _ in range(10)]


def running(name):
    envs = shmvec.ShmVectorEnv(ENVS[name], num_workers=1)
    envs.reset(seed=0)
    play(envs)
    return envs


def new_collector():
    normalizer = shmvec.Normalizer(gamma=0.9, keys=["speed"])
    return shmvec.RolloutCollector([Rover] * 2, 4, normalizer=normalizer, num_workers=1, seed=0)


def collect(collector):
    return collector.collect(lambda obs: np.int32([0, 1]))


def write(folder):
    states = {}
    for name in ENVS:
        with running(name) as envs:
            states[name] = envs.state_dict()
    with new_collector() as collector:
        collect(collector)
        states["collector"] = collector.state_dict()
        collector.normalizer.save(folder / "normalizer.json")
    (folder / "states.pickle.xz").write_bytes(lzma.compress(pickle.dumps(states)))


if __name__ == "__main__":
    write(Path(sys.argv[1]))
