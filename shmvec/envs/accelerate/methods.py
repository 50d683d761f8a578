"""Puts fast methods on an instance, and keeps them out of its copies and pickles."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

#: Functions of `(self, ...)`, by the name of the method that each replaces.
Methods = Mapping[str, Callable[..., Any]]


def install(layer: Any, methods: Methods) -> None:
    # `copy` and `pickle` look for this on the instance. A class with its own, such as EzPickle, keeps it.
    if not any("__getstate__" in vars(cls) for cls in type(layer).__mro__[:-1]):
        methods = {**methods, "__getstate__": own_state}
    for name, function in methods.items():
        vars(layer)[name] = MethodType(function, layer)


def remove(layer: Any) -> None:
    state = getattr(layer, "__dict__", {})
    for name in [name for name, value in state.items() if is_fast(value, layer)]:
        del state[name]


def own_state(layer: Any) -> dict[str, Any]:
    """`vars(layer)` without the fast methods. So a copy is a stock env, and loads without shmvec."""
    return {name: value for name, value in vars(layer).items() if not is_fast(value, layer)}


def is_fast(value: Any, layer: Any) -> bool:
    return (
        type(value) is MethodType
        and value.__self__ is layer
        and getattr(value.__func__, "__globals__", {}).get("__package__") == __package__
    )
