"""Arrays that share memory, such as a flat vector of weights and each layer's view of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.arena import CACHE_LINE
from shmvec.buffers.tree import Array


def keeping_views(arrays: Sequence[Array]) -> list[Any]:
    """What to pickle in place of `arrays`, so that those that share memory still do once they are loaded.

    Plain pickling gives each its own memory, so a write to one would no longer show in the others.
    """
    result: list[Any] = list(arrays)
    for members, low, high in _overlapping(arrays):
        low -= low % CACHE_LINE  # Each keeps its alignment.
        memory = np.zeros(high - low, np.uint8)
        for index in members:
            array = arrays[index]
            place = array.shape, array.dtype, memory, _address(array) - low, array.strides
            _view(place, True)[...] = array
            result[index] = _PickledView(place, array.flags.writeable)
    return result


def without_views(arrays: Sequence[Array]) -> list[Array]:
    """`arrays` in order, less each that is a view of a larger one, or of an earlier one of its size."""
    views = {
        index
        for members, _, _ in _overlapping(arrays)
        for index in members
        for other in members
        if (arrays[other].size, -other) > (arrays[index].size, -index)
        and np.shares_memory(arrays[index], arrays[other])
    }
    return [array for index, array in enumerate(arrays) if index not in views]


def _overlapping(arrays: Sequence[Array]) -> Iterator[tuple[list[int], int, int]]:
    """Each group whose addresses overlap: its indices, its first address, and the one after its last."""
    members, low, high = list[int](), 0, 0
    for start, stop, index in sorted((*_bounds(a), index) for index, a in enumerate(arrays) if a.size):
        if start >= high:
            if len(members) > 1:
                yield members, low, high
            members, low = [], start
        members.append(index)
        high = max(high, stop)
    if len(members) > 1:
        yield members, low, high


def _bounds(array: Array) -> tuple[int, int]:
    start = _address(array)
    if array.flags.forc:
        return start, start + array.nbytes
    reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    back, ahead = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
    return start + back, start + ahead + array.itemsize


def _address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


def _view(place: tuple[Any, ...], writeable: bool) -> Array:
    view: Array = np.ndarray(*place)
    view.flags.writeable = writeable
    return view


class _PickledView:
    def __init__(self, place: tuple[Any, ...], writeable: bool) -> None:
        self._args = place, writeable

    def __reduce__(self) -> tuple[Any, ...]:
        return _view, self._args
