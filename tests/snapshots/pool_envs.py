"""Envs for the tests of pools' states. Workers import this, so it imports little."""

import functools
import random
import socket

import gymnasium as gym
import numpy as np

from tests.support import Counter

CARTPOLE = functools.partial(gym.make, "CartPole-v1")


class Walk(gym.Env):
    """A plain Python env, with a generator of its own beside Gymnasium's."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.noise = np.random.RandomState(self.np_random.integers(1000))
        self.place = np.full(2, (options or {}).get("start", 0.0))
        return self.place.copy(), {}

    def step(self, action):
        self.place += self.noise.normal(action - 1, size=2)
        return self.place.copy(), self.place[0], abs(self.place[1]) > 5, False, {"text": f"{self.place[0]}"}


class Counting(gym.Wrapper):
    steps = 0

    def step(self, action):
        obs, reward, *flags, info = self.env.step(action)
        self.steps += 1
        return obs, reward + self.steps, *flags, info


def normalized(env_id):
    env = gym.wrappers.ClipAction(Counting(gym.make(env_id, max_episode_steps=40)))
    env = gym.wrappers.NormalizeObservation(env)
    env = gym.wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return gym.wrappers.NormalizeReward(env)


def pong():
    env = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0.25)
    env = gym.wrappers.AtariPreprocessing(env, noop_max=3, frame_skip=2)
    return gym.wrappers.FrameStackObservation(gym.wrappers.TimeLimit(env, 45), 2)


def minigrid():
    return gym.make("minigrid:MiniGrid-Dynamic-Obstacles-5x5-v0")


class Global(Counter):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, random.random() + np.random.random(), *rest


class LateTorch(Counter):
    def step(self, action):
        import torch

        obs, _, *rest = super().step(action)
        return obs, torch.rand(()).item(), *rest


class Supplying(Counter):
    """Supplies its own state. It calls `on_state` with "save" or "load" first."""

    def __init__(self, on_state):
        super().__init__()
        self.on_state = on_state

    def state_dict(self):
        self.on_state("save")
        return {"episode": self.episode, "t": self.t}

    def load_state_dict(self, state):
        self.on_state("load")
        vars(self).update(state)


class Connected(Counter):
    def __init__(self):
        super().__init__()
        self.link = socket.socket(socket.AF_UNIX)

    def close(self):
        self.link.close()


def spread():
    from mpe2 import simple_spread_v4

    return simple_spread_v4.parallel_env(max_cycles=12)


def game():
    from mpe2 import simple_v3

    return simple_v3.parallel_env(max_cycles=5)


def walk():
    return gym.wrappers.TimeLimit(Walk(), 13)


def plain():
    return Counting(Walk())


def steps(envs, count=12, action=1):
    return [envs.step(np.full(getattr(envs, "num_envs", 2), action)) for _ in range(count)]


def policy(obs, ctx):
    """It uses all that a collector carries."""
    texts = [len(text or "") for text in ctx.infos.get("text", [""] * len(obs))]
    return (obs.reshape(len(obs), -1).sum(axis=1) * 100 + texts + ctx.is_first).astype(int) % 3
