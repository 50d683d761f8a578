"""Saves arrays by the memory that they cover, so that those which share memory do so again."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
#: An array as a place in some memory: offset, shape, strides, dtype, and whether it is writeable.
Place = tuple[int, tuple[int, ...], tuple[int, ...], np.dtype[Any], bool]


class Run(NamedTuple):
    """Memory that one or more arrays cover."""

    start: int
    stop: int
    members: list[int]  #: Their indices.

    def read(self) -> bytes:
        return bytes((ctypes.c_char * (self.stop - self.start)).from_address(self.start))


def runs_of(arrays: Sequence[Array]) -> list[Run]:
    runs: list[Run] = []
    for (start, stop), index in sorted((bounds(array), index) for index, array in enumerate(arrays)):
        if runs and start < runs[-1].stop:
            runs[-1].members.append(index)
            runs[-1] = runs[-1]._replace(stop=max(stop, runs[-1].stop))
        else:
            runs.append(Run(start, stop, [index]))
    return sorted(runs, key=lambda run: min(run.members))  # So that the order does not depend on addresses.


def bounds(array: Array) -> tuple[int, int]:
    """The address of its first byte, and that after its last."""
    start = array.ctypes.data
    if array.flags.forc:
        return start, start + array.nbytes
    reach = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(x for x in reach if x < 0), start + sum(x for x in reach if x > 0) + array.itemsize


def owner_of(array: Any) -> Any:
    """The array that it is a view of, or itself."""
    while isinstance(array.base, np.ndarray | np.void):
        array = array.base
    return np.asarray(array) if type(array) is np.void else array


def place_of(array: Array, start: int) -> Place:
    """In the memory that begins at the address `start`."""
    return array.ctypes.data - start, array.shape, array.strides, array.dtype, array.flags.writeable


def view(memory: Any, place: Place) -> Array:
    offset, shape, strides, dtype, writeable = place
    array = np.ndarray(shape, dtype, memory, offset, strides)
    if not writeable:
        array.flags.writeable = False
    return array


def restore(contents: bytes, places: Sequence[Place]) -> list[Array]:
    """New arrays on a copy of a run. One that is alone in it owns its memory, as a new array does."""
    if len(places) == 1 and (alone := view(contents, places[0])).flags.forc:
        alone = alone.copy("A")
        alone.flags.writeable = places[0][-1]
        return [alone]
    memory = np.frombuffer(contents, np.uint8).copy()
    return [view(memory, place) for place in places]
