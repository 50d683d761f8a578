"""What the policy has returned in one rollout, as arrays [T, N, ...]."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, checked_column, is_tensor
from shmvec.buffers.columns import object_array
from shmvec.buffers.tree import Array, Tree
from shmvec.policy.answers import split_answer, transpose_advice, widen_floats
from shmvec.rollouts.arrays import Cell, Path, Position, StepArrays, name_of
from shmvec.rollouts.device import Device


class PolicyOutputs:
    def __init__(self, tree: Tree, shape: tuple[int, int], device: Device | None) -> None:
        self._tree, self._device = tree, device
        self.actions, self.extras = StepArrays(shape), StepArrays(shape, device)
        # After an answer that was only arrays, none of them nested, where its parts went.
        self._usual_actions: Array | None = None
        self._usual_extras: dict[Any, Array] = {}

    def clear(self) -> None:
        """Before the first step is sent: a failed try must not fix the extras and dtypes of the next."""
        self._usual_actions = None
        self.actions.clear()
        self.extras.clear()

    def store(self, cell: Cell, count: int, output: Any) -> list[Any]:
        """Check and keep the policy's answer for `count` envs. Storing again overwrites.

        Returns a column for each leaf of the actions, which may be the policy's own memory.
        """
        return self._store_usual(cell, count, output) or self._store_any(cell, count, output)

    def _store_usual(self, cell: Cell, count: int, output: Any) -> list[Any] | None:
        """None, perhaps after storing a part, unless the answer has the form and dtypes of the last."""
        if self._usual_actions is None:
            return None
        if usual := self._usual_extras:
            if type(output) is not tuple or len(output) != 2:
                return None
            output, extras = output
            if type(extras) is not dict or len(extras) != len(usual):
                return None
            for name, array in usual.items():
                if _put_alike(array, cell, count, extras.get(name)) is None:
                    return None
        actions = _put_alike(self._usual_actions, cell, count, output)
        return None if actions is None else [actions]

    def _store_any(self, cell: Cell, count: int, output: Any) -> list[Any]:
        tree, self._usual_actions = self._tree, None
        actions, given = split_answer(output, tree)
        columns = [checked_column(leaf, leaf.pick(actions), count) for leaf in tree.leaves]
        extras: dict[Path, Any] = {}
        for name, value in given.items():
            self._add_leaves((name,), value, count, extras)
        if self.actions and extras.keys() != self.extras.keys():
            now, earlier = (", ".join(map(name_of, paths)) for paths in (extras, self.extras))
            raise ValueError(
                f"the policy returned the extras [{now}], but [{earlier}] earlier in this rollout; return "
                "the same each time, or call reset to drop the unfinished rollout"
            )
        for path, rows in extras.items():
            self.extras.put(path, cell, rows)
        for index, leaf in enumerate(tree.leaves):
            if leaf.dtype is None:
                rows = object_array([None] * count if columns[index] is None else deepcopy(columns[index]))
            else:
                rows = columns[index] = widen_floats(columns[index])
            self.actions.put((index,), cell, rows)
        is_flat = [*extras] == [(name,) for name in given] and not (extras and self._device)
        if is_flat and tree.is_leaf and tree.leaves[0].dtype is not None:
            self._usual_extras = {name: self.extras[name,] for name in given}
            self._usual_actions = self.actions[0,]
        return columns

    def nested_actions(self) -> Any:
        columns = [self.actions[index,] for index in range(len(self._tree.leaves))]
        return self._tree.nest([*map(self._device.upload, columns)] if self._device else columns)

    def _add_leaves(self, path: Path, value: Any, count: int, leaves: dict[Path, Any]) -> None:
        if not hasattr(value, "shape"):
            if isinstance(value, Mapping):
                for key, part in value.items():
                    self._add_leaves((*path, key), part, count, leaves)
                return
            if isinstance(value, tuple) and not _is_rows(value, count):
                for index, part in enumerate(value):
                    self._add_leaves((*path, Position(index)), part, count, leaves)
                return
        if self._device is None:
            rows = widen_floats(as_array(value))
        elif is_tensor(value):
            rows = self._device.move(value)
        elif not is_tensor(rows := self._device.upload(widen_floats(as_array(value)))):
            raise TypeError(f"with a device, the policy's extra {name_of(path)} must be numbers, not objects")
        known = self.extras.get(path)
        expected = (count, *(rows.shape[1:] if known is None else known.shape[2:]))
        if rows.shape != expected:
            raise ValueError(
                f"the policy's extra {name_of(path)} has shape {tuple(rows.shape)}, but must have "
                f"{expected}: a row for each env, alike at every step{transpose_advice(rows.shape, count)}"
            )
        leaves[path] = rows


def _put_alike(array: Array, cell: Cell, count: int, value: Any) -> Array | None:
    """Store an array or a tensor that has the dtype and the rows of `array`, and return it as an array."""
    if type(value) is not np.ndarray:
        if not is_tensor(value):
            return None
        value = as_array(value)
    if value.dtype is not array.dtype or value.shape != (count, *array.shape[2:]):
        return None
    array[cell] = value
    return value  # type: ignore[no-any-return]


def _is_rows(parts: tuple[Any, ...], count: int) -> bool:
    """Whether a tuple is one row for each env, and not a nest of batches such as an LSTM's `(h, c)`.

    The second axis counts too, so that torch's [layers, n, size] is refused even when n is 2.
    """
    are_batches = [
        count in part.shape[:2] if hasattr(part, "shape") else isinstance(part, Mapping | tuple)
        for part in parts
    ]
    return len(parts) == count and not all(are_batches)
