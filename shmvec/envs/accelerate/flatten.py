"""Gymnasium's `FlattenObservation`, for boxes and discrete spaces, and dicts and tuples of them."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

from shmvec.envs.accelerate.known import Known, accelerates, closure_of, find
from shmvec.envs.accelerate.methods import Methods

#: What `gymnasium.spaces.flatten` calls for each class, unless the user has registered something else.
_FLATTENERS = {
    Box: "gymnasium.spaces.utils:_flatten_box_multibinary",
    MultiBinary: "gymnasium.spaces.utils:_flatten_box_multibinary",
    Discrete: "gymnasium.spaces.utils:_flatten_discrete",
    Dict: "gymnasium.spaces.utils:_flatten_dict",
    Tuple: "gymnasium.spaces.utils:_flatten_tuple",
}
_SKIPPED = [
    *_FLATTENERS.values(),
    *(f"gymnasium.spaces:{cls.__name__}.is_np_flattenable" for cls in _FLATTENERS),
]

FLATTEN = Known(
    "gymnasium.wrappers.transform_observation:FlattenObservation",
    ["__init__", "observation", *_SKIPPED],
    ["cd047a494d83"],
)
OLD_FLATTEN = Known(
    "gymnasium.wrappers.flatten_observation:FlattenObservation", ["observation", *_SKIPPED], ["2c14b99e4d36"]
)


@accelerates(FLATTEN)
def _flatten_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    stock = layer.func
    captured = closure_of(stock, type(layer).__init__)
    if captured is None or not _dispatch_is_stock():
        return None
    inner = captured["env"]

    def observation(self: Any, observation: Any) -> Any:
        if self.func is stock and (flat := _flatten(inner.observation_space, observation)) is not None:
            return flat
        return self.func(observation)

    return {"observation": observation}


@accelerates(OLD_FLATTEN)
def _old_flatten_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    def observation(self: Any, observation: Any) -> Any:
        flat = _flatten(self.env.observation_space, observation)
        return type(self).observation(self, observation) if flat is None else flat

    return {"observation": observation} if _dispatch_is_stock() else None


def _dispatch_is_stock() -> bool:
    flatten: Any = spaces.utils.flatten
    return (
        flatten is spaces.flatten
        and closure_of(flatten, functools.singledispatch) is not None
        and all(flatten.dispatch(cls) is find(path) for cls, path in _FLATTENERS.items())
    )


def _flatten(space: Any, value: Any) -> Any:
    """A new vector; None for a space or a value that is not of the usual kind."""
    kind = type(space)
    if kind is Box or kind is MultiBinary:
        return np.asarray(value, space.dtype).flatten()
    if kind is Discrete:
        one_hot = np.zeros(space.n, space.dtype)
        one_hot[value - space.start] = 1
        return one_hot
    if kind is Dict and isinstance(value, dict) and value.keys() >= space.spaces.keys():
        parts = [_flatten(part, value[key]) for key, part in space.spaces.items()]
    elif kind is Tuple and type(value) is tuple and len(value) == len(space.spaces):
        parts = list(map(_flatten, space.spaces, value))
    else:
        return None
    return None if type(None) in map(type, parts) else np.concatenate(parts)
