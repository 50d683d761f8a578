"""MuJoCo's model and data. They are restored in place, so renderers and views of them stay right."""

import copy
import functools
import importlib
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shmvec.errors import UsageError

Restore = Callable[[], None]
_STRUCTS = "MjOption", "MjStatistic", "MjVisual"


class Model:
    """All of it is state, since domain randomisation may change any field."""

    @staticmethod
    def save(model: Any) -> bytes:
        return _compressed(model.__getstate__())

    @staticmethod
    def prepare(live: Any, saved: bytes) -> tuple[Any, Restore | None]:
        if live is not None and live.__getstate__() == _decompressed(saved):
            return live, None
        model = _decoded("MjModel", saved)
        if live is None:
            return copy.copy(model), None
        _require_same_layout(model, live)
        return live, functools.partial(_copy_fields, model, live)


class Data:
    @staticmethod
    def save(data: Any) -> bytes:
        return _compressed(data.__getstate__())

    @staticmethod
    def prepare(live: Any, saved: bytes) -> tuple[Any, Restore | None]:
        data = _decoded("MjData", saved)
        if live is None:
            return copy.copy(data), None
        _require_same_layout(data.model, live.model)
        return live, functools.partial(sys.modules["mujoco"].mj_copyData, live, live.model, data)


def _compressed(state: bytes) -> bytes:
    return zlib.compress(state, 1)


def _decompressed(saved: bytes) -> bytes:
    return zlib.decompress(saved)


@functools.lru_cache(2)
def _decoded(kind: str, saved: bytes) -> Any:
    """Only to copy from: one state is often loaded into many envs."""
    cls = getattr(importlib.import_module("mujoco"), kind)
    value = cls.__new__(cls)
    value.__setstate__(_decompressed(saved))
    return value


def _require_same_layout(saved: Any, live: Any) -> None:
    for name in "names", "nbuffer", "narena", "nq", "nv", "nu":
        if getattr(saved, name) != getattr(live, name):
            raise UsageError(f"the state is of another MuJoCo model, which differs in `{name}`")


def _fields(struct: Any) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(struct, name)) for name in dir(struct) if not name.startswith("_"))


def _copy_fields(source: Any, target: Any) -> None:
    for name, value in _fields(source):
        if type(value) is np.ndarray:
            if (array := getattr(target, name)).flags.writeable:
                array[...] = value
        elif type(value) in (int, float, bool):
            if getattr(type(target), name).fset:
                setattr(target, name, value)
        elif type(value).__qualname__.startswith(_STRUCTS):
            _copy_fields(value, getattr(target, name))
