"""What the policy has returned in one rollout, as arrays [T, N, ...]."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from shmvec.buffers.actions import as_array, checked_column, is_tensor
from shmvec.buffers.columns import object_array
from shmvec.buffers.tree import Array, Tree
from shmvec.policy.answers import split_answer
from shmvec.rollouts.arrays import Cell, Path, Position, StepArrays, name_of
from shmvec.rollouts.device import Device


class PolicyOutputs:
    def __init__(self, tree: Tree, shape: tuple[int, int], device: Device | None) -> None:
        self._tree, self._device = tree, device
        self.actions, self.extras = StepArrays(shape), StepArrays(shape, device)
        self.usual: Array | None = None  #: The actions, if they are one plain array and there are no extras.

    def clear(self) -> None:
        """Before the first step is sent: a failed try must not fix the extras and dtypes of the next."""
        self.usual = None
        self.actions.clear()
        self.extras.clear()

    def store(self, cell: Cell, count: int, output: Any) -> list[Any]:
        """Check and keep the policy's answer for `count` envs. Storing again overwrites.

        Returns a column for each leaf of the actions, which may be the policy's own memory.
        """
        tree, self.usual = self._tree, None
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
                rows = columns[index] = _native(columns[index])
            self.actions.put((index,), cell, rows)
        if tree.is_leaf and tree.leaves[0].dtype is not None and not extras:
            self.usual = self.actions[0,]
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
            rows = _native(as_array(value))
        elif is_tensor(value):
            rows = self._device.move(value)
        elif not is_tensor(rows := self._device.upload(_native(as_array(value)))):
            raise TypeError(f"with a device, the policy's extra {name_of(path)} must be numbers, not objects")
        known = self.extras.get(path)
        expected = (count, *(rows.shape[1:] if known is None else known.shape[2:]))
        if rows.shape != expected:
            raise ValueError(
                f"the policy's extra {name_of(path)} has shape {tuple(rows.shape)}, but must have "
                f"{expected}: a row for each env, alike at every step"
            )
        leaves[path] = rows


def _is_rows(parts: tuple[Any, ...], count: int) -> bool:
    """Whether a tuple is one row for each env, and not a nest of batches such as an LSTM's `(h, c)`.

    The second axis counts too, so that torch's [layers, n, size] is refused even when n is 2.
    """
    are_batches = [
        count in part.shape[:2] if hasattr(part, "shape") else isinstance(part, Mapping | tuple)
        for part in parts
    ]
    return len(parts) == count and not all(are_batches)


def _native(array: Array) -> Array:
    """JAX's bfloat16 and 8-bit floats as float32, which holds them exactly, as `as_array` does for torch."""
    dtype = array.dtype
    return array.astype("float32") if dtype.isbuiltin == 2 and "float" in dtype.name else array
