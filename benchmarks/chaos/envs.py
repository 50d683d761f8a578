"""Envs whose observations tell their whole history. Workers import this module, so it imports little."""

from __future__ import annotations

import time
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import shmvec

WORDS = 1024  # Enough for a batch of six to be lent, and for a torn row to be likely if one is possible.
EPISODE = 7
ACTIONS = 1 << 20  # Each is exact as a float32 reward.
RESET = -1  #: In an observation, the action that stands for a reset.
FAIL = ACTIONS  #: The action on which an env raises.
AGENTS = "a", "b"


class State(NamedTuple):
    """All that an env remembers. A reset changes only `action`."""

    index: int
    life: int  #: Greater in each replacement.
    steps: int = 0
    digest: int = 0  #: Of all actions so far.
    action: int = RESET

    @property
    def terminated(self) -> bool:
        return self.action != RESET and self.steps % (2 * EPISODE) == EPISODE

    @property
    def truncated(self) -> bool:
        return self.action != RESET and self.steps % (2 * EPISODE) == 0

    def after(self, action: int) -> State:
        if action == RESET:
            return self._replace(action=RESET)
        return State(self.index, self.life, self.steps + 1, (self.digest * 31 + action) % (2**31 - 1), action)

    def obs(self) -> np.ndarray:
        """The fields, and then their sum over and over."""
        obs = np.full(WORDS, sum(self))
        obs[: len(self)] = self
        return obs

    def info(self) -> dict:
        # Text takes the control channel, so steps with and without pickled values both occur.
        return {"steps": self.steps} | ({"text": str(self.steps)} if self.steps % 5 == 0 else {})


class Witness(gym.Env):
    """Observes its `State`. The reward is the action."""

    observation_space = gym.spaces.Box(-1, 2**62, (WORDS,), np.int64)
    action_space = gym.spaces.Discrete(ACTIONS + 1)

    def __init__(self, index=None):
        self.now = State(shmvec.env_index() if index is None else index, time.monotonic_ns() >> 10)

    def reset(self, *, seed=None, options=None):
        self.now = self.now.after(RESET)
        return self.now.obs(), self.now.info()

    def step(self, action):
        if action == FAIL:
            raise RuntimeError("asked to fail")
        self.now = now = self.now.after(int(action))
        return now.obs(), float(action), now.terminated, now.truncated, now.info()


def witness_for(context) -> Witness:
    """The `env_creator` of a WorkerSet."""
    return Witness(context["envs_per_worker"] * (context.worker_index - 1) + context.vector_index)


class Seeded(Witness):
    """A `Witness` whose episode depends only on the reset's seed, which it observes as its `life`."""

    def __init__(self):
        super().__init__(0)

    def reset(self, *, seed=None, options=None):
        self.now = self.first_state(seed)
        return self.now.obs(), self.now.info()

    @staticmethod
    def first_state(seed: int) -> State:
        return State(0, seed % 2**31, steps=seed % (2 * EPISODE), digest=seed % 2**31)


class Witnesses:
    """A PettingZoo parallel env in which each agent has a `Witness`. Agent a of env i has index 2i + a."""

    possible_agents, metadata, render_mode = list(AGENTS), {}, None

    def __init__(self):
        first = len(AGENTS) * shmvec.env_index()
        self.envs = {agent: Witness(first + offset) for offset, agent in enumerate(AGENTS)}

    def observation_space(self, agent):
        return Witness.observation_space

    def action_space(self, agent):
        return Witness.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(AGENTS)
        return _by_agent([env.reset() for env in self.envs.values()])

    def step(self, actions):
        result = _by_agent([env.step(actions[agent]) for agent, env in self.envs.items()])
        self.agents = [agent for agent in AGENTS if not (result[2][agent] or result[3][agent])]
        return result

    def close(self):
        pass


def _by_agent(results):
    return tuple(dict(zip(AGENTS, column, strict=True)) for column in zip(*results, strict=True))


def act(offset, obs):
    """The action for one observation or for a batch. It depends on the env's history and on `offset`."""
    return (obs[..., State._fields.index("digest")] * 7 + offset + 1) % ACTIONS


def act_and_keep_head(obs):
    return act(0, obs), {"head": obs[:, :4]}


def act_on_vector(params, obs):
    return act(int(params[0]), obs)


class Policy:
    """`offset` is its one weight."""

    def __init__(self):
        self.offset = np.zeros((), np.int64)

    def __call__(self, obs):
        return act(self.offset, obs)
