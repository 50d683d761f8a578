"""Makes random actions legal, for envs that say which ones are.

The commands draw their actions before the clock starts, when no mask is known. So a layer around each env
keeps an action that the last mask allows, and replaces any other. It draws nothing, so runs reproduce, and
every contender carries the same layer: none has to stop its clock, which would let its workers run ahead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from inspect import getattr_static
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from shmvec.envs import access
from shmvec.envs.adapters import lookup

KEY = "action_mask"
_METHOD = "action_masks"  # sb3-contrib's.


def find_mask(obs: Any, info: Any) -> Any:
    for place in obs, info:
        if isinstance(place, dict) and KEY in place:
            return place[KEY]
    return None


def legal(space: Any, action: Any, mask: Any) -> Any:
    """`action`, or one that `mask` allows. A mask that allows nothing, or does not fit, changes nothing.

    A mask has an entry for each value of a Discrete. For a MultiDiscrete those follow each other in one
    array, or are a sequence of arrays. For a Dict or a Tuple, they are nested as the space is.
    """
    if mask is None:
        return action
    if isinstance(space, spaces.Discrete):
        flat = mask if type(mask) is np.ndarray and mask.ndim == 1 else np.ravel(mask)
        return _choose(action, int(space.start), flat) if len(flat) == int(space.n) else action
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim == 1:
        flat = np.hstack(list(mask)) if isinstance(mask, tuple | list) else np.ravel(mask)
        if flat.size != space.nvec.sum():
            return action
        parts = np.split(flat, space.nvec.cumsum()[:-1])
        return np.array(list(map(_choose, action, space.start, parts)), space.dtype)
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return {key: legal(space[key], part, mask.get(key)) for key, part in action.items()}
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple | list) and len(mask) == len(space):
        return tuple(map(legal, space.spaces, action, mask))
    return action


def _choose(action: Any, start: int, mask: Any) -> Any:
    if mask[index := int(action) - start]:
        return action
    allowed = mask.nonzero()[0]
    return np.int64(allowed.item(index % len(allowed)) + start) if len(allowed) else action


class LegalActions(gym.Wrapper[Any, Any, Any, Any]):
    """For a Gymnasium env. The mask is in its observation or its info, or comes from `action_masks()`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.has_seen_mask = False
        self._space, self._mask = env.action_space, None
        self._has_method = any(callable(getattr_static(x, _METHOD, None)) for x in access.layers(env))

    @property
    def spec(self) -> Any:  # type: ignore[override]
        return self.env.spec  # Gymnasium's would list this layer, and could then not build the env again.

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self._note(result)
        return result

    def step(self, action: Any) -> Any:
        mask = self._mask
        if mask is None and self._has_method:
            mask, self.has_seen_mask = access.get(self.env, _METHOD)(), True
        result = self.env.step(legal(self._space, action, mask))
        self._note(result)
        return result

    def _note(self, result: Any) -> None:
        self._mask = find_mask(result[0], result[-1]) if isinstance(result, tuple) else None
        self.has_seen_mask |= self._mask is not None


class _Layer:
    """A wrapper for an API that has no base class which is sure to be installed."""

    def __init__(self, env: Any) -> None:
        self.env, self.has_seen_mask = env, False

    def __getattr__(self, name: str) -> Any:
        if "env" not in vars(self) or (value := lookup(self.env, name, self)) is self:
            raise AttributeError(name)
        return value


class LegalAgentActions(_Layer):
    """For a PettingZoo parallel env. Each agent's mask is in its observation or its info."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._spaces = {agent: env.action_space(agent) for agent in lookup(env, "possible_agents", ())}
        self._masks: dict[Any, Any] = {}

    def reset(self, **kwargs: Any) -> Any:
        return self._note(self.env.reset(**kwargs))

    def step(self, actions: Mapping[Any, Any]) -> Any:
        masks = self._masks
        return self._note(
            self.env.step({a: legal(self._spaces[a], x, masks.get(a)) for a, x in actions.items()})
        )

    def _note(self, result: Any) -> Any:
        if isinstance(result, tuple) and isinstance(result[0], Mapping) and isinstance(result[-1], Mapping):
            self._masks = {agent: find_mask(obs, result[-1].get(agent)) for agent, obs in result[0].items()}
            self.has_seen_mask = self.has_seen_mask or any(x is not None for x in self._masks.values())
        return result


class LegalEmbodiedActions(_Layer):
    """For an embodied env. The mask is in its observation, and is for the action whose values it counts."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._mask = None
        self._spaces = {
            key: spaces.Discrete(int(x.high) - int(x.low), start=int(x.low))
            for key, x in lookup(env, "act_space", {}).items()
            if np.dtype(x.dtype).kind in "iu" and not x.shape and _is_bounded(x)
        }

    def step(self, action: dict[str, Any]) -> Any:
        chosen = {key: legal(space, action[key], self._mask) for key, space in self._spaces.items()}
        obs = self.env.step(action if action["reset"] else action | chosen)
        self._mask = find_mask(obs, None)
        self.has_seen_mask |= self._mask is not None
        return obs


def _is_bounded(space: Any) -> bool:
    low, high = getattr(space, "low", None), getattr(space, "high", None)
    return low is not None and high is not None and 0 < int(high) - int(low) < 2**31


def legal_batch(make: Callable[[int], Any], count: int) -> Any:
    """The vector env `make(count)` with the same rule. It keeps its class, by which a pool knows it."""
    env = make(count)
    if type(env) is gym.vector.SyncVectorEnv:
        env.envs = list(map(LegalActions, env.envs))
    elif isinstance(env.single_action_space, spaces.Discrete):
        layer = _LegalBatch(env)
        env.reset, env.step = layer.reset, layer.step
    return env


class _LegalBatch:
    def __init__(self, env: Any) -> None:
        self._reset, self._step, self._start = env.reset, env.step, int(env.single_action_space.start)
        self._masks = np.ones((env.num_envs, env.single_action_space.n), bool)

    def reset(self, **kwargs: Any) -> Any:
        return self._note(self._reset(**kwargs))

    def step(self, actions: Any) -> Any:
        masks, indices = self._masks, np.asarray(actions) - self._start
        counts = masks.sum(1)
        kept = masks[np.arange(len(masks)), indices] | (counts == 0)
        others = (masks.cumsum(1) > (indices % np.maximum(counts, 1))[:, None]).argmax(1)
        return self._note(self._step(np.where(kept, actions, others + self._start)))

    def _note(self, result: Any) -> Any:
        if np.shape(masks := find_mask(result[0], result[-1])) == self._masks.shape:
            rows = result[-1].get(f"_{KEY}", slice(None))  # An info's key may be for only some envs.
            self._masks[rows] = np.asarray(masks)[rows]
        return result
