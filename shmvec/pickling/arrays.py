"""Large arrays in factories. Each is stored once, and every env maps it copy-on-write."""

import contextlib
import ctypes
import mmap
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shmvec.ipc.mapping import Mapping
from shmvec.ipc.segment import Segment
from shmvec.pickling.sharing import Enclosed, Enclosures

_LARGE_BYTES = 256 << 10


class LargeArrays:
    """Gathers the large arrays of several pickles."""

    def __init__(self) -> None:
        self._arrays: list[NDArray[Any]] = []
        self._seen: dict[int, tuple[Any, Any]] = {}  # The value is kept so that its id stays its own.

    def reduce(self, value: Any) -> Any:
        """For a pickler's `reducer_override`."""
        if is_plain_tensor(value) and value.nbytes >= _LARGE_BYTES:
            with contextlib.suppress(TypeError, RuntimeError):  # numpy lacks its dtype or its layout.
                return tensor_of, (value.numpy(),)
        if type(value) not in (np.ndarray, np.memmap) or value.nbytes < _LARGE_BYTES or value.dtype.hasobject:
            return NotImplemented
        if id(value) not in self._seen:
            array = value if value.flags.forc else np.ascontiguousarray(value)
            form = type(value), array.shape, array.dtype, array.strides, value.flags.writeable
            self._seen[id(value)] = value, (_array, (len(self._arrays), *form))
            self._arrays.append(array)
        return self._seen[id(value)][1]

    def store(self, enclosures: Enclosures) -> "StoredArrays":
        """Copy them into shared memory. Views that overlap, such as windows of one dataset, are one run."""
        runs: list[list[int]] = []  # The first and last address of each.
        run_of = {}
        for start, index in sorted((array.ctypes.data, index) for index, array in enumerate(self._arrays)):
            if not runs or start >= runs[-1][1]:
                runs.append([start, start])
            runs[-1][1] = max(runs[-1][1], start + self._arrays[index].nbytes)
            run_of[index] = len(runs) - 1, start - runs[-1][0]
        spans, size = [], 0
        for start, stop in runs:
            spans.append((size, stop - start))
            size += -((start - stop) // mmap.PAGESIZE) * mmap.PAGESIZE
        if not size:
            return StoredArrays(None, [])
        segment = Segment.create(size, "a copy of the arrays in the env factories")
        for (start, _), (offset, length) in zip(runs, spans, strict=True):
            ctypes.memmove(segment.memory.address + offset, start, length)
        places = [(*spans[run], within) for _, (run, within) in sorted(run_of.items())]
        self._arrays, self._seen = [], {}
        return StoredArrays(enclosures.add(segment.descriptor), places)


def is_plain_tensor(value: Any) -> bool:
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    return type(value) is tensor and value.is_cpu and not (value.requires_grad or vars(value))


class StoredArrays(NamedTuple):
    file: Enclosed | None
    #: For each array: the offset and size of its run, and its own offset in that run.
    places: list[tuple[int, int, int]]

    @contextlib.contextmanager
    def mapped(self) -> Iterator[None]:
        """Around unpickling one factory."""
        token = _loading.set((self, {}))
        try:
            yield
        finally:
            _loading.reset(token)


_loading: ContextVar[tuple[StoredArrays, dict[int, Mapping]]] = ContextVar("arrays")


def _array(index: int, kind: Any, shape: Any, dtype: Any, strides: Any, writeable: bool) -> Any:
    stored, mappings = _loading.get()
    offset, size, within = stored.places[index]
    if offset not in mappings:
        assert stored.file is not None
        mappings[offset] = Mapping(stored.file.open(), offset, size, private=True)
    array = np.ndarray(shape, dtype, mappings[offset], within, strides)
    array.flags.writeable = writeable
    return array if kind is np.ndarray else array.view(kind)


def tensor_of(array: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(array)
