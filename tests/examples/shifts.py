"""A parallel env whose agents are observed and act at different rates."""

import time

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Shifts(ParallelEnv):
    """Agent "a" always plays. "b" is observed only in even steps, and "c" is terminated in step 2."""

    metadata, render_mode, possible_agents, pause = {"name": "shifts"}, "ansi", ["b", "a", "c"], 0

    def __init__(self, length=4):
        self.length = length

    def observation_space(self, agent):
        box = spaces.Box(0, 1, (2,))
        a = spaces.Dict(x=box, t=spaces.Discrete(9))
        return {"a": a, "b": spaces.Tuple([box, spaces.Box(0, 1, ())]), "c": box}[agent]

    def action_space(self, agent):
        return {"a": spaces.Discrete(5), "b": spaces.Box(0, 1, (2,)), "c": spaces.Discrete(5)}[agent]

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.t, self.agents = 0, list(self.possible_agents)
        return self._observe("abc"), {"a": {"options": str(options)}}

    def step(self, actions):
        time.sleep(self.pause)
        self.t, self.got = (
            self.t + 1,
            {a: (np.asarray(x).dtype, np.asarray(x)) for a, x in actions.items()},
        )
        seen = "a" + "b" * (self.t % 2 == 0) + "c" * (self.t <= 2)
        rewards = {agent: self.rng.random() for agent in seen}
        terminated = {agent: agent == "c" and self.t == 2 for agent in seen}
        infos = {"a": {"t": self.t, "env_defined_actions": None if self.length == 4 else np.float32(1)}}
        return self._observe(seen), rewards, terminated, dict.fromkeys(seen, self.t == self.length), infos

    def render(self):
        return f"step {self.t}"

    def _observe(self, agents):
        x = self.rng.random(2, np.float32)
        return {a: {"a": {"x": x, "t": self.t}, "b": (x, x[0]), "c": 1 - x}[a] for a in agents}
