"""MuJoCo's model and data. They are restored in place, so renderers and views of them stay right."""

import copy
import functools
import importlib
import operator
import re
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shmvec.envs.snapshots import arrays, kinds
from shmvec.errors import UsageError

#: A pickled model or data, in compressed pieces. Most pieces are the same in all envs, such as textures.
Pieces = tuple[bytes, ...]

_PIECE_BYTES = 64 << 10
_STRUCTS = {"MjOption": "opt", "MjStatistic": "stat", "MjVisual": "vis"}


class Model:
    """All of it is state, since domain randomisation may change any field."""

    @staticmethod
    def save(model: Any) -> Pieces:
        return _pack(model.__getstate__(), 0)

    @staticmethod
    def prepare(live: Any, saved: Pieces) -> tuple[Any, Callable[[], None] | None]:
        if live is not None and live.__getstate__() == _unpack(saved):
            return live, None
        model = _decoded("MjModel", saved)
        if live is None:
            return copy.copy(model), None
        _require_same_layout(model, live)
        return live, functools.partial(_copy_fields, model, live)


class Data:
    """All of it, since an env may read contacts and sensors before it steps."""

    @staticmethod
    def save(data: Any) -> Pieces:
        if not (hasattr(data, "model") and hasattr(sys.modules["mujoco"], "mj_copyData")):
            raise TypeError("this version of MuJoCo is too old to restore it")
        # The model's bytes follow the first byte. Cutting there gives the pieces that the model has.
        return _pack(data.__getstate__(), 1)

    @staticmethod
    def prepare(live: Any, saved: Pieces) -> tuple[Any, Callable[[], None] | None]:
        data = _decoded("MjData", saved)
        if live is None:
            return copy.copy(data), None
        _require_same_layout(data.model, live.model)
        return live, functools.partial(sys.modules["mujoco"].mj_copyData, live, live.model, data)


def reduce_view(value: Any, simulators: Iterable[Any]) -> Any:
    """How to get it again from a model or data, if it is a view such as `data.qpos[:2]` or `data.body(1)`."""
    name = type(value).__name__
    for owner in simulators:
        kind = type(owner).__name__
        if isinstance(value, np.ndarray):
            if reduced := _reduce_array(value, owner, kind == "MjModel"):
                return reduced
        elif match := re.fullmatch(rf"_{kind}(\w+)Views", name):
            accessor = operator.methodcaller(match[1].lower(), value.id)
            if accessor(owner) is value:
                return operator.call, (accessor, owner)
        elif name in _STRUCTS and getattr(owner, _STRUCTS[name], None) is value:
            return getattr, (owner, _STRUCTS[name])
    return None


def _reduce_array(array: arrays.Array, owner: Any, is_model: bool) -> Any:
    options = [name for name, value in _fields(owner.opt) if type(value) is np.ndarray] if is_model else []
    for region in "buffer", *(options or ["statistics"]):
        start, stop = arrays.bounds(_memory(owner, region))
        if start <= array.ctypes.data < stop:
            return _view, (owner, region, arrays.place_of(array, start))
    if arrays.owner_of(array).base is _first_field(owner).base:
        raise TypeError("it is a view of a part of MuJoCo's memory that has no fixed place; keep a copy")
    return None


def _first_field(owner: Any) -> Any:
    return owner.qpos0 if hasattr(owner, "qpos0") else owner.qpos


def _memory(owner: Any, region: str) -> arrays.Array:
    """The buffer that holds all arrays of a fixed size, the data's statistics, or an option of the model."""
    if region == "buffer":
        return as_strided(_first_field(owner).view(np.uint8), (owner.nbuffer,), (1,))
    if region == "statistics":  # They lie in the struct itself, up to `energy`.
        size = arrays.bounds(owner.energy)[1] - owner._address
        return as_strided(owner.energy.view(np.uint8)[-1:], (size,), (-1,))[::-1]
    return np.asarray(getattr(owner.opt, region))


def _view(owner: Any, region: str, place: arrays.Place) -> arrays.Array:
    return arrays.view(_memory(owner, region), place)


def _pack(state: bytes, start: int) -> Pieces:
    rest = (state[first : first + _PIECE_BYTES] for first in range(start, len(state), _PIECE_BYTES))
    return tuple(map(_compress, (state[:start], *rest)))


@functools.lru_cache(32)
def _compress(piece: bytes) -> bytes:
    return zlib.compress(piece, 1)


_decompress = functools.lru_cache(32)(zlib.decompress)


def _unpack(saved: Pieces) -> bytes:
    return b"".join(map(_decompress, saved))


@functools.lru_cache(2)
def _decoded(kind: str, saved: Pieces) -> Any:
    """Only to copy from. One state is often loaded into many envs."""
    cls = getattr(importlib.import_module("mujoco"), kind)
    try:
        value = cls.__new__(cls)
        value.__setstate__(_unpack(saved))
    except Exception as error:
        raise UsageError(f"MuJoCo cannot read the state ({error}); use the version that saved it") from error
    return value


def _require_same_layout(saved: Any, live: Any) -> None:
    for name in "names", *_sizes(type(live)):
        if getattr(saved, name) != getattr(live, name):
            raise UsageError(f"the state is of another MuJoCo model, which differs in `{name}`")


@kinds.per_class
def _sizes(cls: Any) -> list[str]:
    return [
        name
        for name in dir(cls)
        if re.fullmatch(r"n[a-zA-Z]+", name) and isinstance(getattr(cls, name), property)
    ]


def _fields(struct: Any) -> list[tuple[str, Any]]:
    return [(name, getattr(struct, name)) for name in dir(struct) if not name.startswith("_")]


def _copy_fields(source: Any, target: Any) -> None:
    for name, value in _fields(source):
        if type(value) is np.ndarray:
            getattr(target, name)[...] = value
        elif type(value) in (int, float, bool):
            if getattr(type(target), name).fset:
                setattr(target, name, value)
        elif type(value).__qualname__.startswith(tuple(_STRUCTS)):
            _copy_fields(value, getattr(target, name))
