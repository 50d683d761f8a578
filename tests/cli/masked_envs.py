"""Envs of each kind that allow one action in five, and raise at any other."""

import elements
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.classic.tictactoe import tictactoe

import shmvec

MASK = spaces.Box(0, 1, (5,), np.int8)


def mask(t):
    return np.eye(5, dtype=np.int8)[t % 5]


def require(action, t):
    if np.any(action != t % 5):
        raise ValueError(f"the action {action} is illegal")


class InInfo(gym.Env):
    observation_space, action_space = spaces.Discrete(8), spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        require(action, self.t)
        self.t += 1
        obs, info = self.observe()
        return obs, 1.0, self.t == 7, False, info

    def observe(self):
        return self.t, {"action_mask": mask(self.t)}


class InObservation(InInfo):
    observation_space = spaces.Dict(action_mask=MASK)

    def observe(self):
        return {"action_mask": mask(self.t)}, {}


class ByMethod(InInfo):
    def observe(self):
        return self.t, {}

    def action_masks(self):
        return [bool(x) for x in mask(self.t)]


class Pair(ParallelEnv):
    """The second agent leaves early, and its observations are never zero."""

    possible_agents, metadata = ["a", "b"], {}

    def observation_space(self, agent):
        return spaces.Discrete(8, start=1)

    def action_space(self, agent):
        return spaces.Discrete(5)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return self.observe()

    def step(self, actions):
        require(np.array([*actions.values()]), self.t)
        self.t += 1
        obs, infos = self.observe()
        ended = {agent: self.t == {"a": 7, "b": 3}[agent] for agent in obs}
        self.agents = [agent for agent in obs if not ended[agent]]
        return obs, dict.fromkeys(obs, 1.0), ended, dict.fromkeys(obs, False), infos

    def observe(self):
        return dict.fromkeys(self.agents, self.t + 1), {a: {"action_mask": mask(self.t)} for a in self.agents}


class Embodied:
    obs_space = dict.fromkeys(("is_first", "is_last", "is_terminal"), elements.Space(bool)) | {
        "reward": elements.Space(np.float32),
        "action_mask": elements.Space(np.int8, (5,)),
    }
    act_space = {"reset": elements.Space(bool), "action": elements.Space(np.int32, (), 0, 5)}

    def step(self, action):
        if action["reset"]:
            self.t = 0
        else:
            require(action["action"], self.t)
            self.t += 1
        flags = {"is_first": self.t == 0, "is_last": self.t == 7, "is_terminal": False}
        return flags | {"reward": np.float32(1), "action_mask": mask(self.t)}


class Batch(gym.vector.VectorEnv):
    single_observation_space, single_action_space = InObservation.observation_space, spaces.Discrete(5)

    def __init__(self, num_envs):
        self.num_envs = num_envs

    def reset(self, *, seed=None, options=None):
        self.t = np.arange(self.num_envs)
        return {"action_mask": mask(self.t)}, {}

    def step(self, actions):
        require(actions, self.t)
        self.t, never = self.t + 1, np.zeros(self.num_envs, bool)
        return {"action_mask": mask(self.t)}, np.ones(self.num_envs), never, never, {}


def batch(num_envs=2):
    return shmvec.batched(Batch, num_envs)


def game():
    """Without the wrapper that forgives an illegal move."""
    return tictactoe.raw_env()
