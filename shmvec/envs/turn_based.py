"""A PettingZoo game whose players take turns, as an ordinary env."""

import math
import sys
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec.buffers.schema import dissect
from shmvec.buffers.tree import Array
from shmvec.envs.adapters import Step
from shmvec.envs.spaces import same_space
from shmvec.errors import MismatchError

_MASK = "action_mask"


def turn_based(aec_env: Any) -> gymnasium.Env[Any, Any]:
    """Make a PettingZoo AEC game a Gymnasium env, in which a step is one move of whoever's turn it is.

    Call it inside a factory: `lambda: shmvec.turn_based(connect_four.env())`. The P players are numbered
    as in `possible_agents`. An observation is a dict:

    - "observation": what the mover observes, without the mask. Of a dict that holds only "observation" and
      "action_mask", it is the former.
    - "action_mask": int8 [n], if the actions are `Discrete(n)`. It comes from the mover's observation, or
      else from its info, or else is all ones. Other action spaces have it only if the observation does.
    - "player": who moves, from 0 to P - 1.
    - "alive": bool [P]: who is still in the game.

    The reward is float64 [P]: what each player got from this move. A player who is out is never asked for a
    move. The episode ends when all are out. It is truncated if any of the last players was truncated and not
    terminated, and else terminated. Its final observation is that of the player whose turn would be next.

    An illegal move goes to the game: PettingZoo's classic games end at once, with -1 for the mover. The info
    is the mover's, less the mask and less any entry that would have to be pickled, such as a list or a
    string. `get_attr("infos")` gives those.

    Args:
        aec_env: A `pettingzoo.AECEnv` whose players all have equal spaces. Closing the result closes it.

    Returns:
        An env with a `reward_space`, for any class that takes vector rewards. With one player, such a class
            gives rewards [N].
    """
    return TurnBased(aec_env)


class TurnBased(gymnasium.Env[Any, Any]):
    """See `turn_based`."""

    def __init__(self, env: Any) -> None:
        _check_game(env)
        self.env = env  #: Under this name, `get_attr`, `set_attr` and `call` reach it.
        self.metadata = dict(getattr(env, "metadata", None) or {})
        self.render_mode = getattr(env, "render_mode", None)
        self._numbers = {agent: number for number, agent in enumerate(env.possible_agents)}
        self.reward_dim = count = len(self._numbers)
        self.reward_space = spaces.Box(-math.inf, math.inf, (count,), np.float64)
        self.action_space = actions = _common_space(env, "action_space")
        observed = _common_space(env, "observation_space")
        parts = {"observation": observed}
        self._observes_mask = isinstance(observed, spaces.Dict) and _MASK in observed.spaces
        if self._observes_mask:
            rest = _without_mask(observed.spaces)
            parts["observation"] = spaces.Dict(list(rest.items())) if isinstance(rest, dict) else rest
            parts[_MASK] = observed[_MASK]
        self._every_action = np.ones(actions.n, np.int8) if isinstance(actions, spaces.Discrete) else None
        if self._every_action is not None:
            parts[_MASK] = spaces.Box(0, 1, self._every_action.shape, np.int8)
        flag: Any = np.dtype(bool)
        parts |= {"player": spaces.Discrete(count), "alive": spaces.Box(0, 1, (count,), flag)}
        self.observation_space = spaces.Dict(list(parts.items()))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.env.reset(seed=seed, options=options)
        return self._observe(self.env.agent_selection, self._playing())

    def step(self, action: Any) -> Step:
        env, rewards, ending = self.env, np.zeros(self.reward_dim), None
        mover = env.agent_selection
        self._move(action, rewards)
        # PettingZoo gives each player that is out one more turn, in which it leaves the game.
        while env.agents:
            playing, selected = self._playing(), env.agent_selection
            if selected in playing:
                obs, info = self._observe(selected, playing)
                return obs, rewards, False, False, info
            if ending is None and not playing:  # The game forgets those who have left.
                ending = *self._observe(self._next_player(), playing), self._is_cut()
            self._move(None, rewards)
            if selected in env.agents and selected not in self._playing():
                raise MismatchError(
                    f"{selected!r} is out, but step(None) left it among the game's agents; make the game's "
                    "step call self._was_dead_step(action) for a player that is out"
                )
        obs, info, is_cut = ending or (*self._observe(mover, []), self._is_cut())
        return obs, rewards, not is_cut, is_cut, info

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _move(self, action: Any, rewards: Array) -> None:
        self.env.step(action)
        for agent, reward in self.env.rewards.items():
            if reward:
                rewards[self._numbers[agent]] += reward

    def _playing(self) -> list[Any]:
        terminated, truncated = self.env.terminations, self.env.truncations
        return [agent for agent in self.env.agents if not (terminated[agent] or truncated[agent])]

    def _next_player(self) -> Any:
        """A game may have set that player aside, so that those who are out leave first."""
        aside = getattr(self.env.unwrapped, "_skip_agent_selection", None)
        return aside if aside in self.env.agents else self.env.agent_selection

    def _is_cut(self) -> bool:
        return any(flag and not self.env.terminations[agent] for agent, flag in self.env.truncations.items())

    def _observe(self, agent: Any, playing: list[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        observed, info = self.env.observe(agent), dict(self.env.infos.get(agent) or {})
        obs = {"observation": observed}
        if self._observes_mask:
            obs = {"observation": _without_mask(observed), _MASK: observed[_MASK]}
        if self._every_action is not None:
            masks = obs.get(_MASK), info.pop(_MASK, None), self._every_action
            obs[_MASK] = np.array(next(mask for mask in masks if mask is not None), np.int8)
        obs["player"] = self._numbers[agent]
        obs["alive"] = np.array([each in playing for each in self._numbers])
        return obs, {key: value for key, value in info.items() if _needs_no_pickling(value)}


def _without_mask(parts: Mapping[str, Any]) -> Any:
    rest = {key: part for key, part in parts.items() if key != _MASK}
    return rest["observation"] if list(rest) == ["observation"] else rest


def _needs_no_pickling(value: Any) -> bool:
    pickled: list[Any] = []
    dissect(value, [], pickled, sys.maxsize)
    return not pickled


def _check_game(env: Any) -> None:
    if not hasattr(type(env), "agent_iter"):
        is_parallel = hasattr(env, "possible_agents") and not isinstance(env, type)
        raise MismatchError(
            f"turn_based takes a PettingZoo AECEnv, not a {type(env).__name__}; "
            + ("give a parallel env to MultiAgentVecEnv" if is_parallel else "build one with a game's env()")
        )
    agents = list(getattr(env, "possible_agents", ()))
    if not agents or len(set(agents)) < len(agents):
        raise MismatchError(f"possible_agents must name one or more players, each once, but is {agents}")


def _common_space(env: Any, name: str) -> Any:
    first, *others = env.possible_agents
    space = getattr(env, name)(first)
    for agent in others:
        if not same_space(space, own := getattr(env, name)(agent)):
            raise MismatchError(
                f"{agent!r} has the {name} {own}, but {first!r} has {space}; turn_based needs them equal, so "
                "pad them in a wrapper"
            )
    return space
