"""Lets a factory ask which env it is building."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from shmvec.errors import UsageError

_index: ContextVar[int] = ContextVar("index")


def env_index() -> int:
    """Inside a factory, or the constructor that it calls: the index of the env that is being built.

    A restarted env gets the index of the one that it replaces. Anywhere else this raises `UsageError`.
    """
    try:
        return _index.get()
    except LookupError:
        raise UsageError(
            "env_index() works only while shmvec calls an env's factory; call it there and keep the result"
        ) from None


def build_as(index: int, factory: Callable[..., Any], *args: Any) -> Any:
    """`factory(*args)`, during which `env_index()` is `index`."""
    token = _index.set(index)
    try:
        return factory(*args)
    finally:
        _index.reset(token)
