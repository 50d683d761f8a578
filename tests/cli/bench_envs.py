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


def burn(seconds):
    done = time.thread_time() + seconds
    while time.thread_time() < done:
        pass


class Burner(Sleeper):
    """Computes for so many seconds in each step and each reset. Episodes have six steps."""

    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, step=0.0, reset=0.0):
        self.step_seconds, self.reset_seconds = step, reset

    def reset(self, *, seed=None, options=None):
        burn(self.reset_seconds)
        self.steps = 0
        return 0, {}

    def step(self, action):
        burn(self.step_seconds)
        self.steps += 1
        return 0, 0.0, self.steps >= 6, False, {}


class Thrice(gym.Wrapper):
    def __init__(self, env, seconds):
        super().__init__(env)
        self.seconds = seconds

    def step(self, action):
        burn(self.seconds)
        return [self.env.step(action) for _ in range(3)][-1]


def stack(wrapper=0.0, step=0.0, reset=0.0):
    return gym.wrappers.ClipAction(Thrice(Burner(step, reset), wrapper))


def noisy_stack():
    noisy()
    return stack()
