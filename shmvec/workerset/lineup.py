"""Which policy plays each agent in each env of a worker."""

from collections.abc import Hashable, Mapping
from typing import Any

from shmvec.buffers.tree import Tree, shape_of
from shmvec.workerset.agent_buffer import AgentBuffer
from shmvec.workerset.filters import filtered_space
from shmvec.workerset.settings import Settings, Spaces, alike


class Lineup:
    """Has a buffer for each agent and each policy that has played it."""

    def __init__(self, settings: Settings, agent_spaces: Spaces, policy_spaces: Spaces) -> None:
        self._settings, self._agent_spaces, self._policy_spaces = settings, agent_spaces, dict(policy_spaces)
        self.agents = {agent: index for index, agent in enumerate(agent_spaces)}  #: The index of each.
        self.buffers: list[AgentBuffer] = []  #: By agent, and then by policy.
        self.by_policy: dict[Hashable, list[AgentBuffer]] = {}
        self._by_pair: dict[tuple[Hashable, Hashable], AgentBuffer] = {}
        if settings.episode_mapping_fn is None:
            for agent in agent_spaces:
                self._buffer(agent, settings.policy_of(agent)).plays[:] = True

    def assign(self, row: int, chosen: Any) -> dict[Hashable, Hashable]:
        """Set an env's policies from what `episode_mapping_fn` returned, and return those of all agents."""
        if not isinstance(chosen, Mapping):
            raise TypeError(
                f"episode_mapping_fn must return a dict from agents to policy ids, not {chosen!r}; "
                f"the agents are {list(self.agents)}"
            )
        if unknown := [agent for agent in chosen if agent not in self.agents]:
            raise ValueError(
                f"episode_mapping_fn names the agent {unknown[0]!r}, but the agents are {list(self.agents)}"
            )
        self._settings.check_ids(chosen.values(), "episode_mapping_fn")
        playing = [
            self._buffer(agent, chosen[agent] if agent in chosen else self._settings.policy_of(agent))
            for agent in self.agents
        ]
        for buffer in self.buffers:
            buffer.plays[row] = buffer in playing
        return {buffer.agent_id: buffer.policy_id for buffer in playing}

    def _buffer(self, agent: Hashable, policy_id: Hashable) -> AgentBuffer:
        if (agent, policy_id) not in self._by_pair:
            self._add(agent, policy_id)
        return self._by_pair[agent, policy_id]

    def _add(self, agent: Hashable, policy_id: Hashable) -> None:
        settings, pair = self._settings, self._agent_spaces[agent]
        if not alike(usual := self._policy_spaces.setdefault(policy_id, pair), pair):
            raise ValueError(
                f"policy {policy_id!r} is to play agent {agent!r}, whose spaces are {pair}, but its own are "
                f"{usual}; give each kind of agent its own policies"
            )
        ids = list(settings.policies)
        policy_id = ids[ids.index(policy_id)]  # `np.random.choice` returns an equal id of another type.
        seen = filtered_space(usual[0]) if settings.observation_filter else usual[0]
        buffer = AgentBuffer(agent, policy_id, Tree(shape_of(seen), "obs"), settings.envs_per_worker)
        self._by_pair[agent, policy_id] = buffer
        self.buffers.append(buffer)
        self.buffers.sort(key=lambda each: (self.agents[each.agent_id], ids.index(each.policy_id)))
        self.by_policy[policy_id] = [each for each in self.buffers if each.policy_id == policy_id]
