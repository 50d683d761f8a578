"""A PettingZoo parallel env as one Gymnasium env, so that an ordinary block seeds, steps and resets it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, cast

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec.buffers.tree import Tree, shape_of
from shmvec.envs.adapters import is_multi_agent
from shmvec.envs.block import as_reward
from shmvec.errors import MismatchError

#: The rows of an observation's "flags". An agent is *observed* if the env gave it an observation in this
#: step, as it does in the step that ends the agent; and *alive* if it is to act in the next.
TERMINATED, TRUNCATED, OBSERVED, ALIVE = range(4)

FINAL_STATE = "shmvec/final_state"  #: The key of the state in the info of a step that cuts an episode short.
#: The key of a `RolloutGame`'s info that holds float64 [3, A]: each agent's reward, terminated and truncated.
OUTCOME = "shmvec/outcome"
AGENTS = "shmvec/agents"  #: The key of its metadata that holds its possible agents.

_NEEDED = ("possible_agents", "observation_space", "action_space", "reset", "step")


class JointEnv(gymnasium.Env[Any, Any]):
    """An action is `{agent: action}`; only those of the env's current agents reach it. An observation is

        "agents":  {agent: observation} for each of the A possible agents; zeros for one not observed
        "rewards": float64 [A], in the order of `possible_agents`
        "flags":   bool [4, A]

    The joint reward is 0. The episode terminates once no agent is alive, and is never truncated.
    The info is the env's own, without the empty dicts of agents.
    """

    def __init__(self, env: Any) -> None:
        _check_parallel(env)
        self.env = env
        self.possible_agents = agents = list(env.possible_agents)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(env, "render_mode", None)
        observed = [(agent, env.observation_space(agent)) for agent in agents]
        self.action_space = spaces.Dict([(agent, env.action_space(agent)) for agent in agents])
        self.observation_space = spaces.Dict(
            agents=spaces.Dict(observed),
            rewards=spaces.Box(-np.inf, np.inf, (len(agents),), np.float64),
            flags=spaces.Box(0, 1, (4, len(agents)), np.bool_),
        )
        self._blanks = {agent: _zeros(space) for agent, space in observed}
        self.gives_final_state = False

    @classmethod
    def build(cls, factory: Callable[[], Any]) -> "JointEnv":
        return cls(factory())

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        observations, infos = _dicts(self.env.reset(seed=seed, options=options), "reset", 2)
        return self._observe(observations, {}, {}, {})[0], self._compact(infos)

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        result = self.env.step({agent: action[agent] for agent in self.env.agents})
        *outcome, infos = _dicts(result, "step", 5)
        observation, over = self._observe(*outcome)
        info = self._compact(infos)
        if over and self.gives_final_state and is_cut(observation["flags"]):
            with contextlib.suppress(Exception):  # Only a caller that asks for it is to get an error.
                info[FINAL_STATE] = self.env.state()
        return observation, 0.0, over, False, info

    def state(self) -> Any:
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _observe(self, observations: Any, rewards: Any, terminated: Any, truncated: Any) -> tuple[Any, bool]:
        agents, blanks = self.possible_agents, self._blanks
        # Some envs leave agents that have ended in their list.
        alive = {agent for agent in self.env.agents if not (terminated.get(agent) or truncated.get(agent))}
        for agent in alive:
            if agent not in blanks:
                raise MismatchError(f"the agent {agent!r} is not one of the env's possible_agents, {agents}")
            if agent not in observations:
                raise MismatchError(f"the agent {agent!r} is alive, but the env gave it no observation")
        flags = [
            [bool(terminated.get(agent)) for agent in agents],
            [bool(truncated.get(agent)) for agent in agents],
            [agent in observations for agent in agents],
            [agent in alive for agent in agents],
        ]
        joint = {
            "agents": {agent: observations.get(agent, blank) for agent, blank in blanks.items()},
            "rewards": np.array([as_reward(rewards.get(agent, 0.0)) for agent in agents]),
            "flags": np.array(flags),
        }
        return joint, not alive

    def _compact(self, infos: Mapping[Any, Any]) -> dict[Any, Any]:
        kept = {}
        for key, info in infos.items():
            if key not in self._blanks:
                kept[key] = info
            elif not (info is None or isinstance(info, Mapping)):
                raise MismatchError(f"the info of {key!r} must be a dict, but is a {type(info).__name__}")
            elif info:
                kept[key] = dict(info)
        return kept


class RolloutGame(JointEnv):
    """The form in which rollouts are collected. An observation is all that a policy or a critic may need:

        "agents": {agent: observation}, as above
        "alive":  {agent: bool}
        "state":  what the env's `state` returns, if the env has a `state_space`

    The episode is truncated if any agent was truncated, and not terminated, in its last step. The agents'
    infos are turned into `{key: {agent: value}}`, and their rewards and flags are under `OUTCOME`.
    """

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        agents, joint = self.possible_agents, cast(spaces.Dict, self.observation_space)
        self.metadata = {**self.metadata, AGENTS: agents}
        flag: Any = np.dtype(bool)
        parts = {
            "agents": joint["agents"],
            "alive": spaces.Dict([(agent, spaces.Box(0, 1, (), flag)) for agent in agents]),
        }
        if isinstance(state_space := getattr(env, "state_space", None), spaces.Space):
            parts["state"] = state_space
        self.observation_space, self._has_state = spaces.Dict(list(parts.items())), "state" in parts

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[Any, Any]]:
        return self._rearranged(*super().reset(seed=seed, options=options))

    def step(self, action: Mapping[Any, Any]) -> tuple[Any, float, bool, bool, dict[Any, Any]]:
        joint, _, over, _, infos = super().step(action)
        cut = over and is_cut(joint["flags"])
        obs, info = self._rearranged(joint, infos, has_state=cut or not over)
        return obs, 0.0, over and not cut, cut, info

    def _rearranged(
        self, joint: Any, infos: dict[Any, Any], has_state: bool = True
    ) -> tuple[Any, dict[Any, Any]]:
        agents, flags = self.possible_agents, joint["flags"]
        obs = {"agents": joint["agents"], "alive": dict(zip(agents, flags[ALIVE], strict=True))}
        if self._has_state and has_state:  # Nobody reads a terminal one, which some envs cannot give.
            obs["state"] = self.env.state()
        by_key: dict[Any, Any] = {}
        for agent in agents:
            for key, value in infos.pop(agent, {}).items():
                by_key.setdefault(key, {})[agent] = value
        for key, value in infos.items():  # These name no agent.
            by_key[key] = dict.fromkeys(agents, value) | by_key[key] if key in by_key else value
        by_key[OUTCOME] = np.array([joint["rewards"], flags[TERMINATED], flags[TRUNCATED]])
        return obs, by_key


def is_cut(flags: Any) -> bool:
    """Whether an agent was truncated and not terminated."""
    return bool((flags[TRUNCATED] > flags[TERMINATED]).any())


def give_final_state(joint: JointEnv) -> None:
    joint.gives_final_state = True


def build_for_rollouts(factory: Callable[[], Any]) -> Any:
    """The factory's env, as a `RolloutGame` if it is PettingZoo's."""
    env = factory()
    return RolloutGame(env) if is_multi_agent(env) else env


def as_rollout_game(joint: JointEnv) -> RolloutGame:
    return RolloutGame(joint.env)


def on_parallel_env(joint: JointEnv, function: Callable[..., Any], *args: Any) -> Any:
    """`function(env, *args)` for the env that the user's factory built."""
    return function(joint.env, *args)


def _check_parallel(env: Any) -> None:
    name = type(env).__name__
    if hasattr(type(env), "agent_iter"):
        raise MismatchError(
            f"the factory returned a {name}, whose agents take turns; build the env with parallel_env(), "
            "or convert it with pettingzoo.utils.aec_to_parallel. For a turn-based game, give "
            "shmvec.turn_based(env) to Pool, ShmVectorEnv or RolloutCollector"
        )
    if missing := [attribute for attribute in _NEEDED if not hasattr(env, attribute)]:
        raise MismatchError(
            f"the factory returned a {name}, which is not a PettingZoo ParallelEnv: "
            f"it lacks {', '.join(missing)}"
        )
    agents = list(env.possible_agents)
    if not agents or len(set(agents)) < len(agents):
        raise MismatchError(f"possible_agents must name one or more agents, each once, but is {agents}")


def _dicts(result: Any, method: str, count: int) -> Any:
    if isinstance(result, tuple) and len(result) == count and all(isinstance(x, Mapping) for x in result):
        return result
    came = [type(part).__name__ for part in result] if isinstance(result, tuple) else type(result).__name__
    raise MismatchError(f"{method} must return {count} dicts keyed by agent, but returned {came}")


def _zeros(space: spaces.Space[Any]) -> Any:
    tree = Tree(shape_of(space), "observation")
    return tree.nest([None if x.dtype is None else np.zeros(x.shape, x.dtype) for x in tree.leaves])
