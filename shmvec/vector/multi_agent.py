"""The vector env class for PettingZoo's parallel envs."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np
from gymnasium import Space
from gymnasium.vector.utils import batch_space

from shmvec.buffers.tree import Array
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.pool import EnvOwner
from shmvec.vector.agent_rows import AgentVectorEnv
from shmvec.vector.games import Games, Info, Round, vector_infos
from shmvec.workers.options import PoolOptions

if TYPE_CHECKING:
    from shmvec.vector.sb3_agents import AgentVecEnv

ByAgent = dict[Any, Any]


class MultiAgentVecEnv(EnvOwner, StateOwner):
    """N PettingZoo parallel envs, with `{agent: array[N, ...]}` in and out.

    Every result has every possible agent. Where an agent has left or has yet to join, its observation is
    zeros, which may lie outside its space, and a leaf of no fixed size is None. An env is reset once all its
    agents have ended. Everything that it returns is the caller's to keep and to change.

    An entry of an env's infos that names no agent goes to every agent. When an env is restarted, every agent
    is truncated with reward 0, and has "restarted" in its info.

    Args:
        env_fns: A function for each env, which builds a `ParallelEnv`. All need the same `possible_agents`,
            in the same order, and the same spaces for each agent. AEC envs need `turn_based` instead.
        autoreset_mode: "SameStep" resets an env in the step in which its last agent ends, and puts
            "final_obs" and "final_info" in the infos of that step's agents. "NextStep" resets it in the step
            after. Under "SameStep" the rewards and flags are the old episode's, and the observations, infos,
            `alive` and `state` the new one's. Under "NextStep" the last step gives the final `state` with no
            agent alive, and the next ignores actions and gives rewards of 0.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        num_envs: N.
        possible_agents, metadata, render_mode: Those of env 0.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        *,
        autoreset_mode: Literal["SameStep", "NextStep"] | enum.Enum = "SameStep",
        **options: Unpack[PoolOptions],
    ) -> None:
        self._games = games = Games(env_fns, autoreset_mode, options)
        self._stepper = games.stepper
        self.num_envs = count = games.num_envs
        self.possible_agents = list(games.agents)
        _, _, self.metadata, self.render_mode = games.stepper.specs[0]
        self._observation_spaces = {a: batch_space(one, count) for a, one in games.observation_spaces.items()}
        self._action_spaces = {a: batch_space(one, count) for a, one in games.action_spaces.items()}

    def observation_space(self, agent: Any) -> Space[Any]:
        """The space of an agent's batch of N observations.

        Args:
            agent: One of `possible_agents`. Any other is a `ValueError`.
        """
        return self._observation_spaces[self._known(agent)]

    def action_space(self, agent: Any) -> Space[Any]:
        """The space of an agent's batch of N actions.

        Args:
            agent: One of `possible_agents`. Any other is a `ValueError`.
        """
        return self._action_spaces[self._known(agent)]

    def single_observation_space(self, agent: Any) -> Space[Any]:
        """The space of an agent's observation in one env.

        Args:
            agent: One of `possible_agents`. Any other is a `ValueError`.
        """
        return self._games.observation_spaces[self._known(agent)]  # type: ignore[no-any-return]

    def single_action_space(self, agent: Any) -> Space[Any]:
        """The space of an agent's action in one env.

        Args:
            agent: One of `possible_agents`. Any other is a `ValueError`.
        """
        return self._games.action_spaces[self._known(agent)]  # type: ignore[no-any-return]

    @property
    def alive(self) -> ByAgent:
        """For each agent, a new bool [N]: the envs in which it acts in the next step."""
        return self._by_agent(self._games.alive)

    def reset(self, seed: Any = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        """Reset all envs.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
            options: One dict for each env's `reset`, or a list with an entry for each env.

        Returns:
            Two dicts by agent: observations [N, ...], and infos in Gymnasium's layout.
        """
        result = self._games.reset(seed, options)
        return result.obs, self._infos(result)

    def step(self, actions: Mapping[Any, Any]) -> tuple[ByAgent, ByAgent, ByAgent, ByAgent, ByAgent]:
        """Step all envs.

        Args:
            actions: A batch [N, ...] for every possible agent. An action is ignored where its agent is not
                `alive`.

        Returns:
            Five dicts by agent: observations [N, ...], rewards float64 [N], terminations bool [N],
                truncations bool [N], and infos with an array [N] for each key and a mask under "_key".
        """
        if not isinstance(actions, Mapping):
            raise TypeError(f"actions must be a dict with a batch for each agent, not {type(actions)}")
        for agent in actions:
            self._known(agent)
        result = self._games.step(actions)
        rewards, terminations, truncations = map(self._by_agent, result[1:4])
        return result.obs, rewards, terminations, truncations, self._infos(result)

    def state(self, *, final: bool = False) -> Any:
        """The global states [N, ...] that go with the latest observations; a tuple if their shapes differ.

        While this is called after every step, the workers call each env's `state` at the end of the step, so
        that should have no side effects.

        Args:
            final: An env that the last step has reset after truncating an agent gives the state in which that
                episode ended, from which a critic bootstraps. Workers keep those once `state` has been
                called, so call it before the first step, or this is a `UsageError`.
        """
        states = self._games.states(final)
        stack = all(isinstance(each, np.ndarray) and each.shape == states[0].shape for each in states)
        return np.stack(states) if stack else tuple(states)

    def render(self) -> list[Any]:
        """A list with what each env's `render` returns."""
        return self.call("render")

    def as_vector_env(self) -> AgentVectorEnv:
        """A Gymnasium `VectorEnv` over the same envs, with a row for each agent of each.

        All agents need equal spaces, or this is a `UsageError`. Closing either object closes both.

        Step only one of them at a time. Gymnasium's observation wrappers need the autoreset mode "NextStep".
        Attributes and methods of the envs are reached through this object.
        """
        return AgentVectorEnv(self._games)

    def as_sb3(self) -> "AgentVecEnv":
        """A Stable-Baselines3 `VecEnv` over the same envs, with a row for each agent of each.

        All agents need equal spaces and the autoreset mode must be "SameStep", or this is a `UsageError`.
        Closing either object closes both.
        """
        from shmvec.vector.sb3_agents import AgentVecEnv

        return AgentVecEnv(self._games)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers. Results stay valid."""
        self._games.close()

    def _apply(self, function: Callable[..., Any], args: Any, env_ids: Any, key: Any = None) -> list[Any]:
        return self._games.apply(function, args, env_ids, key)

    def _own_state(self) -> dict[str, Any]:
        return self._games.own_state()

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._games.load_with(load_envs, own)

    def _known(self, agent: Any) -> Any:
        if agent not in self._action_spaces:
            raise ValueError(f"there is no agent {agent!r}; the possible agents are {self._games.agents}")
        return agent

    def _by_agent(self, table: Array) -> ByAgent:
        return dict(zip(self._games.agents, table.T.copy(), strict=True))

    def _infos(self, result: Round) -> dict[Any, Info]:
        agents = self._games.agents
        endings = {row: ending for row, ending in result.endings.items() if ending.observed}
        parts = zip(
            agents,
            _split_by_agent(result.infos, len(agents)),
            _split_by_agent(endings, len(agents)),
            strict=True,
        )
        return {agent: vector_infos(infos, ends, self.num_envs) for agent, infos, ends in parts}


def _split_by_agent(by_row: Mapping[int, Any], num_agents: int) -> list[dict[int, Any]]:
    """For each agent, its values by env."""
    by_agent: list[dict[int, Any]] = [{} for _ in range(num_agents)]
    for row, value in by_row.items():
        by_agent[row % num_agents][row // num_agents] = value
    return by_agent
