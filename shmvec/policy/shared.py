"""Hands the same bytes to any number of workers, such as a policy or its weights."""

import mmap
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec.buffers.arena import CACHE_LINE
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment

_COPY_BYTES = 4 << 20  # Above this, mapping pages copy-on-write is cheaper than copying them.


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


def pickle_apart(value: Any) -> list[Any]:
    """A pickle, and then the memory of each array in it, which is not copied."""
    buffers: list[pickle.PickleBuffer] = []
    return [pickle.dumps(value, 5, buffer_callback=buffers.append), *buffers]


def unpickle_apart(pieces: Sequence[memoryview]) -> Any:
    """The value from what `pickle_apart` gave. Its arrays stand on these pieces."""
    return pickle.loads(pieces[0], buffers=pieces[1:])
