"""Puts fast methods on an instance, and keeps them out of its copies and pickles.

Before Python 3.13, reading an object's `__dict__` slows down its attributes for good. So that is only done to
the layers that get fast methods.
"""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

#: Functions of `(self, ...)`, by the name of the method that each replaces.
Methods = Mapping[str, Callable[..., Any]]


def install(layer: Any, methods: Methods) -> None:
    # `copy` and `pickle` look for this on the instance. A class with its own, such as EzPickle, keeps it.
    if not any("__getstate__" in vars(cls) for cls in type(layer).__mro__[:-1]):
        methods = {**methods, "__getstate__": own_state}
    refill(layer, vars(layer) | {name: _bind(function, layer, name) for name, function in methods.items()})


def refill(layer: Any, entries: Mapping[str, Any]) -> None:
    """Make these all of its `__dict__`. That then shares no keys with other instances, which gives back most
    of the speed that reading it has cost."""
    state, items = vars(layer), [*entries.items()]
    try:
        state.clear()
    finally:  # Or Ctrl-C could leave an env in the caller's process without attributes.
        state.update(items)


def remove(layer: Any) -> None:
    for name in [*overridden(layer), "__getstate__"]:
        if is_fast(getattr(layer, name)):
            del vars(layer)[name]


def own_state(layer: Any) -> dict[str, Any]:
    """`vars(layer)` without the fast methods. So a copy is a stock env, and loads without shmvec."""
    return {name: value for name, value in vars(layer).items() if not is_fast(value)}


def is_fast(value: Any) -> bool:
    return type(value) is functools.partial and vars(value).get("__module__") == __name__


def overridden(instance: Any) -> list[str]:
    """The methods of its class that the instance has another value for."""
    cls = type(instance)
    return [
        name
        for name in _method_names(cls)  # type: ignore[arg-type]
        if type(method := getattr(instance, name)) is not MethodType
        or method.__self__ is not instance
        or method.__func__ is not getattr(cls, name)
    ]


def finish_step(wrapper: Any, action: Any, result: Any) -> Any:
    """The class's `step`, for a wrapper whose fast one has already got `result` from the layer beneath."""
    inner = wrapper.env
    try:
        wrapper.env = SimpleNamespace(step=lambda action: result)
        return type(wrapper).step(wrapper, action)
    finally:
        wrapper.env = inner


def _bind(function: Callable[..., Any], layer: Any, name: str) -> Callable[..., Any]:
    """A bound method, but for how it is copied.

    Some programs save an env as `deepcopy(vars(env))`, and later put that back. A real bound method would
    then step a copy of the env.
    """

    def deepcopy(memo: dict[int, Any]) -> Any:
        return _bind(function, memo.get(id(layer), layer), name)

    def reduce(protocol: int) -> Any:
        return (_bind, (function, layer, name)) if function is own_state else (getattr, (layer, name))

    method = functools.partial(function, layer)
    vars(method).update(__module__=__name__, __name__=name, __deepcopy__=deepcopy, __reduce_ex__=reduce)
    return method


@functools.cache
def _method_names(cls: type) -> list[str]:
    members = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    return [name for name, value in members.items() if type(value) is FunctionType]
