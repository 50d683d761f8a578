"""Objects that a worker shares with the trainer, where all others are copied: what `multiprocessing` can
hand to a child, such as proxies, pipes, locks, queues and tensors in shared memory."""

import contextlib
import ctypes
import functools
import gc
import io
import mmap
import os
import pickle
import socket
import sys
import types
import uuid
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from multiprocessing import context, reduction, resource_tracker, synchronize
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from shmvec.ipc.channel import Bundled, bundle, unbundle
from shmvec.ipc.descriptors import Descriptor
from shmvec.pickling import live_envs
from shmvec.pickling.relay import RelayedSemaphore, start_relay

_CTYPES = ctypes._SimpleCData, ctypes.Array, ctypes.Structure, ctypes.Union
_CODE = type, types.ModuleType, types.FunctionType


class NeedsFork(TypeError):
    """Only a fork can share this object well."""


def is_shared(value: Any) -> bool:
    kind: Any = type(value)
    if _always_shared(kind):
        return True
    if issubclass(kind, _CTYPES):
        return hasattr(value, "_wrapper")
    if (torch := sys.modules.get("torch")) is None or not issubclass(kind, getattr(torch, "Tensor", ())):
        return False
    return bool(value.is_cpu and value.layout is torch.strided and value.is_shared())


@functools.lru_cache(maxsize=512)
def _always_shared(kind: type) -> bool:
    return kind is socket.socket or any(
        str(x.__module__).startswith("multiprocessing.") for x in kind.__mro__
    )


def views_shared_memory(array: Any) -> bool:
    """Whether it stands on a `multiprocessing.Array`, a `SharedMemory` or a writable mapping."""
    base = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if type(base) is memoryview else base.base
    return bool(array.flags.writeable) and (type(base) is mmap.mmap or is_shared(base))


def copy_unless_shared(value: Any) -> Any:
    """A deep copy, in which shared objects are the originals."""
    due, seen, shared = [value], set[int](), {}
    while due:
        if id(each := due.pop()) not in seen and not issubclass(type(each), _CODE):
            seen.add(id(each))
            if is_shared(each):
                shared[id(each)] = each
            else:
                due += filter(gc.is_tracked, gc.get_referents(each))
    return live_envs.deepcopy(value, shared)


class _Fd(NamedTuple):
    number: int

    def fileno(self) -> int:
        return self.number


class Enclosures:
    """The open files that one or more pickles refer to."""

    def __init__(self, *, can_fork: bool = False) -> None:
        """With `can_fork`, a lock that would need a relay raises NeedsFork."""
        self.can_fork = can_fork
        self._files: dict[int, int] = {}
        self._owners: dict[int, tuple[Any, Any]] = {}
        self._bundle: Descriptor | None = None

    def reduce(self, value: Any) -> Any:
        """For a pickler's `reducer_override`."""
        if type(value) is Bundled:  # A pickle within this one.
            return _rebundle, (bytes(value), self.add(value.bundle, value))
        if not is_shared(value):
            return NotImplemented
        if id(value) not in self._owners:
            file, before = io.BytesIO(), context.get_spawning_popen()
            try:
                context.set_spawning_popen(self)  # type: ignore[arg-type]
                _SharingPickler(file, self).dump(value)
            finally:
                context.set_spawning_popen(before)
            # An env may close its pipe, so each gets its own. Anything else is opened once in a worker.
            token = None if isinstance(value, Connection | socket.socket) else uuid.uuid4().hex
            self._owners[id(value)] = value, (_open_shared, (token, file.getvalue(), self.tracker()))
        return self._owners[id(value)][1]

    def add(self, file: Any, owner: Any = None) -> "Enclosed":
        """Enclose an object with a `fileno`."""
        self._owners[id(file)] = (file, owner), None
        return Enclosed(self.duplicate_for_child(file.fileno()))

    def tracker(self) -> "Enclosed | None":
        """For `use_tracker`."""
        fd = resource_tracker._resource_tracker._fd  # type: ignore[attr-defined]
        return None if fd is None else Enclosed(self.duplicate_for_child(fd))

    def seal(self, payload: bytes) -> bytes:
        """`payload`, such that a channel sends these files along. Nothing can be added afterwards."""
        if not (self._files or self._owners):
            return payload
        self._bundle = self._bundle or bundle([*map(_Fd, self._files)])
        sealed = Bundled(payload)
        sealed.bundle, sealed.owners = self._bundle, [*self._owners.values()]
        return sealed

    # multiprocessing asks these two of the object that is starting a process.

    def duplicate_for_child(self, fd: int) -> int:
        return self._files.setdefault(fd, len(self._files))

    def DupFd(self, index: int) -> "Enclosed":
        return Enclosed(index)


class _SharingPickler(reduction.ForkingPickler):
    def __init__(self, file: io.BytesIO, enclosures: Enclosures) -> None:
        super().__init__(file)
        self._enclosures = enclosures

    def reducer_override(self, value: Any) -> Any:
        semaphore: Any = value._semlock if isinstance(value, synchronize.SemLock) else None  # type: ignore[attr-defined]
        if semaphore is None or semaphore.name is not None:
            return NotImplemented
        if self._enclosures.can_fork:
            raise NeedsFork(
                'it holds a lock of the "fork" context of multiprocessing; those of get_context("spawn") '
                "can be sent"
            )
        return _relayed, (type(value), self._enclosures.add(start_relay(semaphore)), semaphore.maxvalue)


# The rest runs in the worker.

_files: ContextVar[Callable[[], list[Descriptor]]] = ContextVar("files")
_opened: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


class Enclosed(NamedTuple):
    """One of the files of the pickle that is being loaded."""

    position: int

    def open(self) -> Descriptor:
        return Descriptor.open(os.dup, _files.get()()[self.position].fileno())

    def detach(self) -> int:
        """As multiprocessing's own handles do."""
        return self.open().detach()


@contextlib.contextmanager
def enclosed_in(payload: bytes) -> Iterator[None]:
    """Around unpickling what refers to the files of this payload."""
    token = _files.set(functools.cache(lambda: unbundle(payload.bundle)))  # type: ignore[attr-defined]
    try:
        yield
    finally:
        _files.reset(token)


def use_tracker(tracker: Enclosed | None) -> None:
    """A resource tracker of the worker's own would remove the trainer's `SharedMemory` as the worker ends."""
    own: Any = resource_tracker._resource_tracker
    if tracker is not None and own._fd is None:
        own._fd = tracker.detach()


def _open_shared(token: str | None, pickled: bytes, tracker: Enclosed | None) -> Any:
    if token is None or (value := _opened.get(token)) is None:
        use_tracker(tracker)
        value = pickle.loads(pickled)
        with contextlib.suppress(TypeError):  # It takes no weak reference.
            _opened[token or ""] = value
    return value


def _rebundle(payload: bytes, files: Enclosed) -> Bundled:
    bundled = Bundled(payload)
    bundled.bundle = files.open()
    return bundled


def _relayed(kind: Any, relay: Enclosed, maxvalue: int) -> Any:
    lock = kind.__new__(kind)
    lock._semlock = RelayedSemaphore(relay.open(), maxvalue)
    lock._make_methods()
    return lock
