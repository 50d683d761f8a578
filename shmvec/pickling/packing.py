"""What a worker needs at its start. Each value is a pickle of its own, so that each env gets its own copy of
what its factory holds. Open files and large arrays are common to them all."""

import collections
import functools
import io
import pickle
import random
import sys
import types
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import Space

from shmvec.pickling import script
from shmvec.pickling.arrays import LargeArrays, StoredArrays
from shmvec.pickling.codec import RequestPickler
from shmvec.pickling.sharing import Enclosures, NeedsFork, enclosed_in, is_shared, views_shared_memory
from shmvec.pickling.summary import is_record

_COPIED = (
    types.FunctionType, types.MethodType, types.CellType, functools.partial, types.SimpleNamespace,
    collections.deque, collections.OrderedDict, collections.defaultdict, collections.Counter, random.Random,
    np.random.Generator, np.random.RandomState, np.random.BitGenerator, np.random.SeedSequence, Space,
    script.ScriptGlobals,
)  # fmt: skip


class Packer:
    def __init__(self, *, can_fork: bool = False) -> None:
        """With `can_fork`, `pack` raises NeedsFork for what only a fork shares."""
        self.enclosures, self.arrays = Enclosures(can_fork=can_fork), LargeArrays()
        self.code: list[Any] = []  #: The functions, classes and modules that `pack` has met.
        self.inherited: list[Any] = []  #: What the pickles of `pack_for_fork` refer to.

    def pack(self, value: Any) -> bytes:
        pickler = _PackingPickler(file := io.BytesIO(), self)
        pickler.dump(value)
        self.code += pickler.code
        return file.getvalue()

    def pack_for_fork(self, value: Any) -> bytes:
        """How a forked worker gives a further env its own copy of the plain data in `value`. All other
        objects stay the inherited ones, and none of their pickling methods runs."""
        _InheritingPickler(file := io.BytesIO(), self).dump(value)
        return file.getvalue()

    def finish(self) -> StoredArrays:
        """After this, `enclosures.seal` makes the payload for an `Unpacker`."""
        self.code = []
        return self.arrays.store(self.enclosures)


class _PackingPickler(RequestPickler):
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file, packer.enclosures)
        self._packer = packer

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray and self._packer.enclosures.can_fork and views_shared_memory(value):
            raise NeedsFork("it holds a view of shared memory; let it hold the shared object, and view that")
        reduced = NotImplemented if is_shared(value) else self._packer.arrays.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class _InheritingPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file)
        self._packer = packer
        self.globals_ref[id(vars(sys.modules["__main__"]))] = script.ScriptGlobals()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is np.ndarray and value.flags.writeable and _owner(value).flags.owndata:
            return self._packer.arrays.reduce(value)
        if issubclass(kind, _COPIED) or (is_record(kind) and _is_plain(kind) and not is_shared(value)):
            return super().reducer_override(value)
        self._packer.inherited.append(value)
        return _inherited, (len(self._packer.inherited) - 1,)


def _owner(array: Any) -> Any:
    return array.base if isinstance(array.base, np.ndarray) else array


def _is_plain(kind: type) -> bool:
    """Whether an instance is no more than its attributes."""
    own = {name for base in kind.__mro__[:-1] for name in vars(base)}
    hooks = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__getattr__", "__del__", "__new__"
    return own.isdisjoint(hooks)


_inheritance: ContextVar[list[Any]] = ContextVar("inheritance")


def _inherited(index: int) -> Any:
    return _inheritance.get()[index]


class Unpacker:
    """The worker's side of a `Packer`."""

    def __init__(self, sealed: bytes, arrays: StoredArrays, inherited: list[Any]) -> None:
        self.sealed, self._arrays, self._inherited = sealed, arrays, inherited

    def unpack(self, packed: bytes, *, into_main: bool = False, shared: Collection[str] = ()) -> Any:
        """A new copy of a value. See `script.loading` for the keywords."""
        _inheritance.set(self._inherited)
        with script.loading(into_main, False, shared), enclosed_in(self.sealed), self._arrays.mapped():
            return pickle.loads(packed)
