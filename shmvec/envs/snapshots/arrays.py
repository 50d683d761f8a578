"""Saves arrays by the memory that they cover, so that those which share memory do so again."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class View(NamedTuple):
    """An array, as a place in a run of memory."""

    run: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    writeable: bool

    def of(self, memory: Any) -> Array:
        array = np.ndarray(self.shape, self.dtype, memory, self.offset, self.strides)
        array.flags.writeable = self.writeable and array.flags.writeable
        return array


def bounds(array: Array) -> tuple[int, int]:
    """The address of its first byte, and that after its last."""
    start = array.ctypes.data
    if array.flags.forc:
        return start, start + array.nbytes
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(x for x in reach if x < 0), start + sum(x for x in reach if x > 0) + array.itemsize


def owner_of(array: Array) -> Array:
    """The array that it is a view of, or itself."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def view_in(run: int, start: int, array: Array) -> View:
    return View(
        run, array.ctypes.data - start, array.shape, array.strides, array.dtype, array.flags.writeable
    )


def overlapping(arrays: Sequence[Array]) -> list[tuple[int, int, list[Array]]]:
    """The runs of memory that the arrays cover: the bounds of each, and its arrays."""
    runs: list[Any] = []
    for (start, stop), index in sorted((bounds(array), index) for index, array in enumerate(arrays)):
        if not runs or start >= runs[-1][1]:
            runs.append([start, stop, []])
        runs[-1][1] = max(runs[-1][1], stop)
        runs[-1][2].append(arrays[index])
    return runs


def read(start: int, stop: int) -> bytes:
    return bytes((ctypes.c_char * (stop - start)).from_address(start))
