"""Arrays [T, N, ...] whose dtype and shape are learnt from the first rows that are stored."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec.rollouts.device import Device

#: Indexes n rows of a [T, N] array: a step, a step and some envs, or a step for each of some envs.
Cell = Any
#: The keys that lead to a leaf of a nested value.
Path = tuple[Any, ...]


class Position(int):
    """In a path, an index into a tuple. Any other key is a dict's."""


class StepArrays(dict[Path, Any]):
    """Rows that were never stored hold zeros, or None in an array of objects."""

    def __init__(self, shape: tuple[int, int], device: Device | None = None) -> None:
        self.shape, self._device = shape, device

    def put(self, path: Path, cell: Cell, rows: Any) -> None:
        """Store `rows` [n, ...], which are a tensor if there is a device. The dtype widens as needed."""
        array = self.get(path)
        if array is None:
            self[path] = array = self.blank(rows.shape[1:], rows.dtype)
        elif rows.dtype != array.dtype:  # Say, an int at first and a fraction now.
            if self._device:
                array, rows = self._device.promoted(array, rows)
            else:
                array = array.astype(np.result_type(array.dtype, rows.dtype), copy=False)
            self[path] = array
        array[cell] = rows

    def put_columns(self, arrays: Mapping[Path, Any], envs: slice) -> None:
        """Store all steps of some envs, each array being [T, n, ...]."""
        for path, array in arrays.items():
            if path not in self:
                self[path] = self.blank(array.shape[2:], array.dtype)
            if array.shape[2:] != self[path].shape[2:]:
                raise ValueError(
                    f"{name_of(path)} has rows of shape {array.shape[2:]} in one worker and "
                    f"{self[path].shape[2:]} in another; give it one shape, and call reset"
                )
            self.put(path, (slice(None), envs), array)

    def blank(self, row_shape: tuple[int, ...], dtype: Any) -> Any:
        shape = (*self.shape, *row_shape)
        return self._device.zeros(shape, dtype) if self._device else blank(shape, dtype)

    def nested(self) -> dict[Any, Any]:
        """The arrays in the dicts and tuples that their paths describe."""
        nest: dict[Any, Any] = _nested(self)
        return nest


def blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return np.empty(shape, object) if dtype.kind == "O" else np.zeros(shape, dtype)


def name_of(path: Path) -> str:
    return repr(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _nested(leaves: Mapping[Path, Any]) -> Any:
    if () in leaves:
        return leaves[()]
    parts: dict[Any, dict[Path, Any]] = {}
    for (key, *rest), leaf in leaves.items():
        parts.setdefault(key, {})[tuple(rest)] = leaf
    nest = {key: _nested(part) for key, part in parts.items()}
    return tuple(nest.values()) if Position in map(type, nest) else nest
