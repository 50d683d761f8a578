"""Hands one value to any number of workers, such as a policy or its weights."""

import itertools
import mmap
import pickle
from typing import Any

import numpy as np

from shmvec.buffers.arena import CACHE_LINE
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment

_COPY_BYTES = 4 << 20  # Above this, mapping pages copy-on-write is cheaper than copying them.


def share(value: Any, purpose: str = "the policy") -> Descriptor:
    """A new segment with a copy of `value`. It is written once, so no reader can see half of it.

    It holds a count of pieces and their sizes, and then the pieces: a pickle, and the memory of its arrays.
    """
    buffers: list[pickle.PickleBuffer] = []
    pickled = pickle.dumps(value, 5, buffer_callback=buffers.append)
    pieces = [memoryview(pickled), *(buffer.raw() for buffer in buffers)]
    header = np.array([len(pieces), *map(len, pieces)], np.int64)
    spans = _spans(header)
    segment = Segment.create(spans[-1].stop, purpose)
    segment.memory[: header.nbytes] = header.tobytes()
    for span, piece in zip(spans, pieces, strict=True):
        segment.memory[span] = piece
    return segment.descriptor


class SharedValue:
    """What `share` wrote, in any process."""

    def __init__(self, descriptor: Descriptor) -> None:
        self._descriptor, self._memory = descriptor, memoryview(Segment(descriptor).memory)
        count = np.frombuffer(self._memory, np.int64, 1).item()
        self._spans = _spans(np.frombuffer(self._memory, np.int64, 1 + count))

    def view(self) -> Any:
        """The value, whose arrays are read-only and stand on the shared memory."""
        return self._load(self._memory.toreadonly())

    def copy(self) -> Any:
        """The value, whose arrays are private. Each is aligned, since kernels may round by alignment."""
        size = len(self._memory)
        if size > _COPY_BYTES:
            return self._load(memoryview(mmap.mmap(self._descriptor.fileno(), 0, access=mmap.ACCESS_COPY)))
        room = np.empty(size + CACHE_LINE, np.uint8)
        start = -room.__array_interface__["data"][0] % CACHE_LINE
        private = room.data[start : start + size]
        private[:] = self._memory
        return self._load(private)

    def _load(self, memory: memoryview) -> Any:
        pickled, *buffers = (memory[span] for span in self._spans)
        return pickle.loads(pickled, buffers=buffers)


def _spans(header: Any) -> list[slice]:
    """Where the pieces lie. Each begins on a cache line."""
    sizes = header[1:].tolist()
    starts = itertools.accumulate(size + -size % CACHE_LINE for size in (header.nbytes, *sizes))
    return [slice(start, start + size) for start, size in zip(starts, sizes, strict=False)]
