"""The six workloads, the stacks of wrappers, and the synthetic env behind the sweeps and three workloads."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
from gymnasium import wrappers


class Synthetic(gym.Env):
    """Returns one fixed observation, and ends after 200 steps.

    A step burns `work` seconds of CPU time, and with probability `stall_chance` also sleeps `stall` seconds.
    """

    def __init__(self, shape=(4,), dtype=np.float32, work=0.0, stall=0.0, stall_chance=0.0):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.action_space = gym.spaces.Discrete(2)
        self.work, self.stall, self.stall_chance = work, stall, stall_chance
        self.obs = np.ones(shape, dtype)  # Zeros would all be read from the kernel's one zero page.
        self.steps = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.obs, {}

    def step(self, action):
        if self.work:
            # CPU time, not wall time: an env that has lost its core must not go on working.
            done = time.thread_time() + self.work
            while time.thread_time() < done:
                pass
        if self.stall and self.np_random.random() < self.stall_chance:
            time.sleep(self.stall)
        self.steps += 1
        return self.obs, 0.0, self.steps >= 200, False, {}


@dataclass(frozen=True)
class Workload:
    """`num_envs` copies of the env that `make` builds. Vary one with `dataclasses.replace`."""

    name: str
    make: Callable[[], gym.Env]
    num_envs: int

    @property
    def fns(self) -> list[Callable[[], gym.Env]]:
        return [self.make] * self.num_envs


def make_atari(env_id: str, **options) -> gym.Env:
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.make(env_id, **options)


def make_pong(**options) -> gym.Env:
    return make_atari("ALE/Pong-v5", **options)


def make_straggler() -> gym.Env:
    return Synthetic(work=0.5e-3, stall=20e-3, stall_chance=1 / 50)


def make_sleeper() -> gym.Env:
    """Stands for an env that only waits for a simulator."""
    return Synthetic(stall=5e-3, stall_chance=1)


def make_control_stack(env_id: str) -> gym.Env:
    """The wrappers of CleanRL's PPO for continuous actions."""
    env = wrappers.FlattenObservation(gym.make(env_id))
    env = wrappers.NormalizeObservation(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(env)))
    env = wrappers.TransformObservation(env, lambda obs: np.clip(obs, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def make_breakout_stack() -> gym.Env:
    """The wrappers of CleanRL's PPO for Atari."""
    from stable_baselines3.common import atari_wrappers as sb3

    env = wrappers.RecordEpisodeStatistics(make_atari("BreakoutNoFrameskip-v4"))
    env = sb3.EpisodicLifeEnv(sb3.MaxAndSkipEnv(sb3.NoopResetEnv(env)))
    env = wrappers.ResizeObservation(sb3.ClipRewardEnv(sb3.FireResetEnv(env)), (84, 84))
    return wrappers.FrameStackObservation(wrappers.GrayscaleObservation(env), 4)


def make_pong84() -> gym.Env:
    return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(make_atari("PongNoFrameskip-v4")), 4)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("null", Synthetic, 16),
        Workload("image", partial(Synthetic, (4, 84, 84), np.uint8), 16),
        Workload("cartpole", partial(gym.make, "CartPole-v1"), 64),
        Workload("cheetah", partial(gym.make, "HalfCheetah-v5"), 16),
        Workload("pong", make_pong, 16),
        Workload("straggler", make_straggler, 16),
    )
}

#: Envs as people train on them. `stacks.py` and `compare.py` measure these.
STACKS = {
    workload.name: workload
    for workload in (
        Workload("pendulum-stack", partial(make_control_stack, "Pendulum-v1"), 32),
        Workload("cheetah-stack", partial(make_control_stack, "HalfCheetah-v5"), 16),
        Workload("hopper-stack", partial(make_control_stack, "Hopper-v5"), 16),
        Workload("breakout-stack", make_breakout_stack, 16),
        Workload("pong84", make_pong84, 16),
        WORKLOADS["cheetah"],
    )
}
