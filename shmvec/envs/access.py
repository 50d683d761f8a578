"""Gets, sets and calls an env's attributes through its wrappers. These run in the worker."""

from collections.abc import Iterator, Mapping, Sequence
from inspect import getattr_static
from typing import Any

_MISSING = object()


def layers(env: Any) -> Iterator[Any]:
    """The env's wrappers from the outside in, then the env itself."""
    seen = set()
    while id(env) not in seen:
        seen.add(id(env))
        yield env
        # PettingZoo's parallel envs keep the game that they convert in `aec_env`.
        env = _own(env, "env", _own(env, "aec_env", env))


def _own(layer: Any, name: str, default: Any) -> Any:
    """An entry of `vars(layer)`. Before Python 3.13, asking for that dict slows the object down for good."""
    cls: Any = type(layer)
    if hasattr(cls, name) or cls.__getattribute__ is not object.__getattribute__:
        return getattr(layer, "__dict__", {}).get(name, default)
    try:
        return object.__getattribute__(layer, name)
    except AttributeError:
        return default


def _owners(env: Any, name: str) -> list[Any]:
    """The layers that define `name` themselves. Older wrappers forward any name, which does not count."""
    return [layer for layer in layers(env) if getattr_static(layer, name, _MISSING) is not _MISSING]


def get(env: Any, name: str) -> Any:
    """The attribute of the outermost layer that has it."""
    for layer in (*_owners(env, name), *layers(env)):
        if (value := getattr(layer, name, _MISSING)) is not _MISSING:
            return value
    raise AttributeError(f"neither the env nor any of its wrappers has an attribute {name!r}")


def has(env: Any, name: str) -> bool:
    try:
        get(env, name)
    except AttributeError:
        return False
    return True


def is_wrapped(env: Any, wrapper: type | tuple[str, str]) -> bool:
    """Whether a wrapper is of this class, which may be given as its module and qualified name."""
    *wrappers, _ = layers(env)
    if isinstance(wrapper, type):
        return any(isinstance(layer, wrapper) for layer in wrappers)
    return any((cls.__module__, cls.__qualname__) == wrapper for w in wrappers for cls in type(w).__mro__)


def call(env: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return get(env, name)(*args, **kwargs)


def call_or_get(env: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    value = get(env, name)
    return value(*args, **kwargs) if callable(value) else value


def set_on_owner(env: Any, name: str, value: Any) -> None:
    """Set the attribute where `get` finds it; a new one goes on the env itself, which can then see it."""
    setattr([*_owners(env, name), _core(env)][0], name, value)


def _core(env: Any) -> Any:
    """The first layer that is no wrapper. An env may keep its simulator in an attribute `env`."""
    for layer in layers(env):
        if not hasattr(type(layer), "__getattr__") and getattr(layer, "unwrapped", layer) is layer:
            break
    return layer


def set_on_owner_or_outermost(env: Any, name: str, value: Any) -> None:
    setattr([*_owners(env, name), env][0], name, value)


def set_on_outermost(env: Any, name: str, value: Any) -> str | None:
    """Returns the class of the inner layer whose attribute the new one hides, if there is one."""
    before = _owners(env, name)
    setattr(env, name, value)
    hides = before and before[0] is not env and _owners(env, name)[0] is env
    return type(before[0]).__name__ if hides else None
