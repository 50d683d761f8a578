"""Gymnasium's `Transform` wrappers and `ClipReward`, where their function calls nothing but `np.clip`.

The function's own code still runs, with its own captured variables. Only its `np` is another.
"""

from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from shmvec.envs.accelerate.known import Known, accelerates
from shmvec.envs.accelerate.methods import Methods
from shmvec.envs.accelerate.ufuncs import clip, operand

ACTION = Known("gymnasium.wrappers.transform_action:TransformAction", ["action"], ["a8cf2629e8fd"])
OBSERVATION = Known(
    "gymnasium.wrappers.transform_observation:TransformObservation",
    ["observation"],
    ["b35c0062ba2a", "22d7c870c5a9"],
)
REWARD = Known(
    "gymnasium.wrappers.transform_reward:TransformReward", ["reward"], ["82df494ea7b9", "eb1b4dd7f239"]
)
CLIP_REWARD = Known("gymnasium.wrappers.transform_reward:ClipReward", ["reward"], ["82df494ea7b9"])

_DOUBLES = {float, np.float64}
_BOUNDS = {*_DOUBLES, int}
_SCALARS = {*_DOUBLES, np.float32}
_ABSENT: Any = object()


@accelerates(ACTION, OBSERVATION, REWARD, CLIP_REWARD)
def _transform(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    state = vars(layer)
    attribute = "func" if "func" in state else "f"
    given = state.get(attribute)
    if type(given) is not FunctionType or not _only_clips(given):
        return None
    code, scope, alias = given.__code__, given.__globals__, given.__code__.co_names[0]
    own_scope = {name: scope[name] for name in ("__name__", "__builtins__") if name in scope} | {
        alias: _NUMPY
    }
    fast = FunctionType(code, own_scope, given.__name__, given.__defaults__, given.__closure__)
    fast.__kwdefaults__ = given.__kwdefaults__

    def transform(self: Any, value: Any) -> Any:
        function = getattr(self, attribute)
        return fast(value) if function is given and scope.get(alias) is np else function(value)

    name = next(name for name in ("action", "observation", "reward") if name in dir(type(layer)))
    return {name: transform}


def _only_clips(function: FunctionType) -> bool:
    """Whether the only global names and attributes in its code are numpy and `clip`."""
    code = function.__code__
    return (
        code.co_names[1:] == ("clip",)
        and function.__globals__.get(code.co_names[0]) is np
        and "clip" not in function.__globals__
        and not any(isinstance(constant, CodeType) for constant in code.co_consts)
        and type(np.clip) is type(np.squeeze)  # Else it has been patched.
    )


def _clip(a: Any, a_min: Any = _ABSENT, a_max: Any = _ABSENT, *rest: Any, **others: Any) -> Any:
    if type(a_min) in _BOUNDS and type(a_max) in _BOUNDS and not rest and not others:
        kind = type(a)
        if kind is np.ndarray and a.ndim and (dtype := a.dtype).kind == "f":
            return clip(a, a_min and operand(a_min, dtype), a_max and operand(a_max, dtype))
        if kind in _DOUBLES and -1e18 < a_min < float(a) < a_max < 1e18:
            return np.float64(a) if kind is float else a
        if kind in _SCALARS:
            return clip(np.array(a), a_min, a_max)
    if rest:
        return np.clip(a, a_min, a_max, *rest, **others)
    bounds = {name: bound for name, bound in (("a_min", a_min), ("a_max", a_max)) if bound is not _ABSENT}
    return np.clip(a, **bounds, **others)


_NUMPY = ModuleType("numpy")
vars(_NUMPY).update(clip=_clip, __getattr__=partial(getattr, np))
