"""A parallel env whose agents come and go, and the serial run that multi-agent results must equal."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces


class Relay:
    """Agent "b" is terminated in step 2, "c" joins in step 3, and the rest are truncated in step `length`.

    An agent observes [seed, step, its action] in a buffer that is reused, and is paid its action.
    """

    metadata = {"render_fps": 7}

    def __init__(self, length=5, agents=("b", "a", "c"), spoil=None):
        self.length, self.possible_agents, self.spoil = length, list(agents), spoil
        self._buffers = {agent: np.zeros(3) for agent in agents}
        self.seed = self.calls = 0

    def observation_space(self, agent):
        return spaces.Box(0, 100, (3,), np.float64)

    def action_space(self, agent):
        return spaces.Discrete(100)

    def reset(self, seed=None, options=None):
        self.seed, self.options = self.seed if seed is None else seed, options
        self.t, self.agents = 0, ["a", "b"]
        return self._observe({"a": 0, "b": 0}), {"a": {"first": True}, "b": {}}

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.t += 1
        rewards = {agent: int(action) for agent, action in actions.items()} | (
            {"c": 0} if self.t == 3 else {}
        )
        terminated = {agent: agent == "b" and self.t == 2 for agent in rewards}
        truncated = dict.fromkeys(rewards, self.t == self.length)
        self.agents = [agent for agent in rewards if not (terminated[agent] or truncated[agent])]
        infos = {agent: {"t": self.t} for agent in rewards}
        result = self._observe(rewards), rewards, terminated, truncated, infos
        return self.spoil(self, result) or result if self.spoil else result

    def state(self):
        return np.array([self.seed, self.t])

    def count(self):
        self.calls += 1
        return self.calls

    def _observe(self, actions):
        for agent, action in actions.items():
            self._buffers[agent][:] = self.seed, self.t, action
        return {agent: self._buffers[agent] for agent in actions}


class NestedRelay(Relay):
    """Nested spaces, with a leaf of no fixed size."""

    def observation_space(self, agent):
        return spaces.Dict(numbers=super().observation_space(agent), name=spaces.Text(1))

    def action_space(self, agent):
        return spaces.Dict(pick=super().action_space(agent))

    def step(self, actions):
        return super().step({agent: action["pick"] for agent, action in actions.items()})

    def _observe(self, actions):
        return {agent: {"numbers": obs, "name": agent} for agent, obs in super()._observe(actions).items()}


class SerialStep(NamedTuple):
    obs: dict
    rewards: dict
    terminated: dict
    truncated: dict
    infos: dict
    final: Any  #: The observations and infos from before a reset, or None.


def serial_step(env, actions):
    obs, rewards, terminated, truncated, infos = env.step({agent: actions[agent] for agent in env.agents})
    final = None
    if not env.agents:
        final = {agent: each.copy() for agent, each in obs.items()}, dict(infos)
        obs, infos = env.reset()
    return SerialStep(obs, rewards, terminated, truncated, infos, final)
