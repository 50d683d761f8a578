"""Named arrays laid end to end in one segment."""

import math
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmvec.buffers.tree import Array
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment

CACHE_LINE = 64


class Arena:
    """Both sides of a segment compute the same offsets from the same `fields`, so none is sent."""

    def __init__(
        self,
        fields: Mapping[Any, tuple[tuple[int, ...], DTypeLike]],
        purpose: str,
        descriptor: Descriptor | None = None,
    ) -> None:
        """Allocate the arrays, zeroed, or map those behind `descriptor`."""
        self.offsets: dict[Hashable, int] = {}
        size = 0
        for name, (shape, dtype) in fields.items():
            self.offsets[name] = size
            size += -(-math.prod(shape) * np.dtype(dtype).itemsize // CACHE_LINE) * CACHE_LINE
        segment = Segment(descriptor) if descriptor else Segment.create(size, purpose)
        self.descriptor, self.memory = segment.descriptor, segment.memory
        self._arrays: dict[Hashable, Array] = {
            name: np.ndarray(shape, dtype, self.memory, self.offsets[name])
            for name, (shape, dtype) in fields.items()
        }

    def __getitem__(self, name: Hashable) -> Array:
        return self._arrays[name]
