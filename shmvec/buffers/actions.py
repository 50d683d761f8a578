"""Actions in shared memory, in whatever dtype the caller used."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from shmvec.buffers.arena import Arena
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array, Leaf, Tree

MOST_FORMATS = 256
_WIDEST = 8  # Bytes for each element: room for any of _DTYPES.
_DTYPES = [np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8")]
_CODES = {dtype: code for code, dtype in enumerate(_DTYPES)}
_PICKLED = len(_DTYPES)


def action_fields(tree: Tree, num_envs: int) -> dict[Any, Any]:
    fields: dict[Any, Any] = {
        ("action", index): ((num_envs, _WIDEST * int(np.prod(leaf.shape))), np.uint8)
        for index, leaf in enumerate(tree.leaves)
    }
    return fields | {"formats": ((MOST_FORMATS, len(tree.leaves)), np.uint8)}


def is_tensor(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.Tensor)


def as_array(value: Any) -> Array:
    """A list, an array or a tensor on any device as an array, perhaps of the same memory. Floats that numpy
    lacks become float32, which holds them exactly."""
    if not is_tensor(value):
        try:
            return np.asarray(value)
        except (RuntimeError, TypeError):  # A list may hold tensors that numpy cannot convert.
            if not isinstance(value, list | tuple):
                raise
            return np.asarray([as_array(item) for item in value])
    try:
        return np.asarray(value.numpy(force=True))
    except TypeError:
        return np.asarray(value.float().numpy(force=True))


class ActionTable:
    """Each env has a row for each leaf. An order names a *format*: the dtype that each leaf has in it.

    Leaves of no fixed size, and numbers of other dtypes, are pickled and go by the control channel.
    """

    def __init__(self, tree: Tree, arena: Arena) -> None:
        self._tree, self._arena = tree, arena
        self._formats: dict[tuple[int, ...], int] = {}
        self._views: dict[int, list[Any]] = {}
        self._usual: tuple[Any, tuple[int, ...], int, Any] = (None, (), 0, None)

    def write_usual(self, actions: Any) -> int | None:
        """Store a batch for all envs if it is a plain array like the last, and return its format."""
        dtype, shape, format_id, view = self._usual
        if type(actions) is not np.ndarray or actions.dtype is not dtype or actions.shape != shape:
            return None
        view[...] = actions
        return format_id

    def write(self, actions: Any, rows: Rows, count: int) -> tuple[int, dict[int, Any]]:
        """Check and store a batch for `count` envs. Returns its format, and its pickled columns by leaf.

        None in place of a column of no fixed size gives each env None, and sends nothing.
        """
        dtype, shape, format_id, view = self._usual
        if type(actions) is np.ndarray and actions.dtype is dtype and actions.shape == (count, *shape[1:]):
            view[rows] = actions
            return format_id, {}
        columns = [checked_column(leaf, leaf.pick(actions), count) for leaf in self._tree.leaves]
        codes = tuple(
            _PICKLED if leaf.dtype is None else _CODES.get(column.dtype, _PICKLED)
            for leaf, column in zip(self._tree.leaves, columns, strict=True)
        )
        format_id = self._format_of(codes)
        pickled = {}
        for index, (view, column) in enumerate(zip(self._views_of(format_id), columns, strict=True)):
            if view is not None:
                view[rows] = column
                if self._tree.is_leaf:
                    self._usual = column.dtype, view.shape, format_id, view
            elif column is not None:
                pickled[index] = column
        return format_id, pickled

    def reader(self, format_id: int, rows: Rows) -> Callable[[Any], list[Any]]:
        """A function of an order's pickled columns, which gives a column for each leaf.

        An env may keep or change its action: rows are copied, as taking a scalar from a column is.
        """
        views = self._views_of(format_id)
        if any(view is None for view in views):
            nones = [None] * len(self._arena["action", 0][rows])
            return lambda pickled: [
                (pickled or {}).get(index, nones) if view is None else view[rows].copy()
                for index, view in enumerate(views)
            ]
        if not isinstance(rows, slice):
            return lambda _: [view[rows] for view in views]
        mine = [view[rows] for view in views]
        if all(view.ndim == 1 for view in mine):
            return lambda _: mine
        return lambda _: [view.copy() for view in mine]

    def _format_of(self, codes: tuple[int, ...]) -> int:
        if codes not in self._formats:
            if len(self._formats) == MOST_FORMATS:
                raise ValueError(f"actions came in over {MOST_FORMATS} combinations of dtypes; keep to fewer")
            self._arena["formats"][len(self._formats)] = codes
            self._formats[codes] = len(self._formats)
        return self._formats[codes]

    def _views_of(self, format_id: int) -> list[Any]:
        if format_id not in self._views:
            codes = self._arena["formats"][format_id].tolist()
            self._views[format_id] = [
                None if code == _PICKLED else self._view(index, _DTYPES[code])
                for index, code in enumerate(codes)
            ]
        return self._views[format_id]

    def _view(self, index: int, dtype: np.dtype[Any]) -> Array:
        data = self._arena["action", index]
        used = data.shape[1] // _WIDEST * dtype.itemsize
        return data[:, :used].view(dtype).reshape(len(data), *self._tree.leaves[index].shape)


def checked_column(leaf: Leaf, column: Any, count: int) -> Any:
    """A leaf's actions for `count` envs: an array of the right shape, or as given if it has no fixed size."""
    if leaf.dtype is None and column is None:
        return None
    try:
        given = len(column)
    except TypeError:
        raise TypeError(f"{leaf.name} must be a batch with an entry for each env, not {column!r}") from None
    if given != count:
        raise ValueError(f"{leaf.name} has {given} entries, but {count} envs are to step; pass one for each")
    if leaf.dtype is None:
        return column
    expected = (count, *leaf.shape)
    try:
        array = as_array(column)
    except ValueError:
        raise ValueError(f"{leaf.name} is ragged, but its space needs a batch of shape {expected}") from None
    if array.shape != expected:
        raise ValueError(f"{leaf.name} has shape {array.shape}, but its space needs a batch of {expected}")
    return array
