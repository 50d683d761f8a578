"""Envs for the tests of `shmvec bench`, which names them as `module:factory`."""

import os
import signal
import time

import gymnasium as gym


class Sleeper(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, seconds=0.0):
        self.seconds = seconds

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        return 0, 0.0, False, False, {}


class Metrics(Sleeper):
    """Episodes of two steps. It writes what was done to it into a file as it closes."""

    def __init__(self, path):
        self.path, self.log = path, []

    def reset(self, *, seed=None, options=None):
        self.log.append("r")
        return 0, {}

    def step(self, action):
        self.log.append("s")
        return 0, 0.0, self.log[-2] == "s", False, {}

    def close(self):
        self.path.write_text("".join(self.log))


def noisy():
    print("from Python")
    os.write(1, b"from C\n")
    return Sleeper()


def raises():
    raise KeyError("no such level")


def crashes():
    os.kill(os.getpid(), signal.SIGKILL)


def needs_package():
    raise gym.error.DependencyNotInstalled('Box3D is not installed,\nrun `pip install "box3d"`')
