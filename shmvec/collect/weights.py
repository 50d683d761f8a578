"""Reads and writes a policy's weights, and broadcasts them to workers. It never imports torch."""

import functools
import mmap
import pickle
import sys
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shmvec.collect.reach import is_library, variables
from shmvec.collect.tasks import start_task
from shmvec.engine.engine import Engine
from shmvec.engine.link import Job
from shmvec.engine.session import Session
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment
from shmvec.layout.arena import CACHE_LINE
from shmvec.layout.tree import Array

_COPY_BYTES = 4 << 20  # Above this, mapping pages copy-on-write is cheaper than copying them.
_NO_WEIGHTS = ("gymnasium", "gym", "logging", "torch.optim")


def is_tensor(value: Any) -> bool:
    """Nothing is a tensor unless somebody has imported torch."""
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def is_torch_module(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def find_weights(policy: Any) -> dict[str, Any]:
    """The arrays and tensors that a policy can reach, themselves and not copies, by dotted name.

    A torch module has those of its `state_dict`, under the same names. Read-only arrays are constants.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}

    def visit(path: str, value: Any) -> None:
        if isinstance(value, str | bytes | int | float | np.generic | ModuleType | None) or id(value) in seen:
            return
        seen[id(value)] = value
        if is_tensor(value) or (isinstance(value, np.ndarray) and value.dtype.kind in "biufc"):
            if is_tensor(value) or value.flags.writeable:
                while path in found:
                    path += "'"
                found[path] = value
            return
        for name, part in _parts(value):
            visit(f"{path}.{name}" if path and name != "" else f"{path}{name}", part)

    visit("", policy)
    return found


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if is_torch_module(value):
        yield from value.state_dict(keep_vars=True).items()
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple | deque):
        yield from enumerate(value)
    elif isinstance(value, MethodType):
        yield from (("", value.__self__), ("", value.__func__))
    elif isinstance(value, functools.partial):
        yield from (("", value.func), ("", value.args), ("", value.keywords))
    elif isinstance(value, FunctionType | type):
        yield from ((variable.name, part) for variable, part in variables(value))
    elif not any(f"{type(value).__module__}.".startswith(f"{name}.") for name in _NO_WEIGHTS):
        state = object.__getstate__(value) if type(value).__module__ != "builtins" else None
        for attributes in state if isinstance(state, tuple) else (state,):  # Its dict, and its slots.
            yield from (attributes or {}).items()
        if not is_library(type(value).__module__):
            yield "", type(value)


def to_numpy(value: Any) -> Array:
    """An array or a tensor as an array, perhaps of the same memory. Floats that numpy lacks become float32,
    which holds them exactly."""
    if not is_tensor(value):
        return np.asarray(value)
    try:
        return np.asarray(value.numpy(force=True))
    except TypeError:
        return np.asarray(value.float().numpy(force=True))


def as_array(weight: Any) -> Array:
    """As `to_numpy`, but always a copy."""
    return np.array(to_numpy(weight))


def assign(weight: Any, value: Any) -> None:
    """Write into an array or a tensor, in place."""
    if is_tensor(weight):
        weight.detach().copy_(sys.modules["torch"].from_numpy(as_array(value)))
    else:
        np.copyto(weight, as_array(value) if is_tensor(value) else value, casting="same_kind")


def get_weights(policy: Any) -> Any:
    """A copy of a policy's weights as `{name: array}`, or whatever its own `get_weights` returns."""
    if manages_own_weights(policy):
        return policy.get_weights()
    return {name: as_array(weight) for name, weight in find_weights(policy).items()}


def set_weights(policy: Any, weights: Any) -> None:
    """Write what `get_weights` gave into a policy, in place. Weights that do not fit change nothing."""
    if manages_own_weights(policy):
        policy.set_weights(weights)
        return
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of arrays by name, not a {type(weights).__name__}")
    own = find_weights(policy)
    tied = policy.state_dict().keys() if is_torch_module(policy) else ()  # Further names of one tensor.
    missing = [name for name in own if name not in weights]
    unknown = [name for name in weights if name not in own and name not in tied]
    if missing or unknown:
        raise ValueError(f"the weights do not fit the policy: missing {missing}, unknown {unknown}")
    for name, weight in own.items():
        if (shape := tuple(np.shape(weights[name]))) != tuple(weight.shape):
            raise ValueError(f"weight {name!r} has shape {shape}, but the policy's has {tuple(weight.shape)}")
    for name, weight in own.items():
        assign(weight, weights[name])


def manages_own_weights(policy: Any) -> bool:
    return callable(getattr(policy, "get_weights", None)) and callable(getattr(policy, "set_weights", None))


class SharedBuffers:
    """Byte strings in a segment of their own. It is written once, so no reader can see half of it."""

    def __init__(self, descriptor: Descriptor, spans: Sequence[tuple[int, int]]) -> None:
        """Map what another process has written."""
        self.descriptor, self.spans = descriptor, spans
        self._memory = Segment(descriptor).memory

    @classmethod
    def write(cls, buffers: Sequence[Any], purpose: str) -> "SharedBuffers":
        views = [pickle.PickleBuffer(buffer).raw() for buffer in buffers]
        spans, size = [], 0
        for view in views:
            spans.append((size, size + len(view)))
            size += -(-len(view) // CACHE_LINE) * CACHE_LINE
        shared = cls(Segment.create(size, purpose).descriptor, spans)
        for view, (start, stop) in zip(views, spans, strict=True):
            shared._memory[start:stop] = view
        return shared

    def views(self) -> list[memoryview]:
        """The shared bytes themselves, read-only."""
        return self._cut(memoryview(self._memory).toreadonly())

    def copies(self) -> list[memoryview]:
        """Private, writable copies, each aligned to a cache line: kernels may round by alignment."""
        size = len(self._memory)
        if size > _COPY_BYTES:
            return self._cut(memoryview(mmap.mmap(self.descriptor.fileno(), 0, access=mmap.ACCESS_COPY)))
        room = np.empty(size + CACHE_LINE, np.uint8)
        start = -room.__array_interface__["data"][0] % CACHE_LINE
        private = room.data[start : start + size]
        private[:] = self._memory
        return self._cut(private)

    def _cut(self, whole: memoryview) -> list[memoryview]:
        return [whole[start:stop] for start, stop in self.spans]


class SharedWeights:
    """One version of some weights, written once to shared memory for any number of workers and engines.

    `weights` is any nesting of dicts, lists, arrays and plain values, such as `{policy_id: {name: array}}`.
    """

    def __init__(self, weights: Any, version: int) -> None:
        self.version = version
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(weights, 5, buffer_callback=buffers.append)
        self._shared = SharedBuffers.write([outline, *buffers], "the weights")

    def send(
        self, engine: Engine, install: Callable[..., Any], *args: Any, key: Hashable = "weights"
    ) -> list[Job]:
        """Queue `install(session, weights, version, *args)` on every worker, with its own copy of the
        weights. Replacements run the last one that succeeded under each `key`. See `finish_tasks`."""
        call = _install, self._shared.spans, self.version, install, args
        return [
            start_task(engine, worker, *call, descriptors=[self._shared.descriptor], key=key)
            for worker in range(len(engine.splits))
        ]


def _install(
    session: Session, spans: Any, version: int, install: Callable[..., Any], args: Sequence[Any]
) -> Any:
    outline, *buffers = SharedBuffers(session.descriptors[0], spans).copies()
    return install(session, pickle.loads(outline, buffers=buffers), version, *args)
