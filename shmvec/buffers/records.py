"""Tables of one nested value for each env: infos, final infos and final observations.

A row is a schema's id and the value's packed leaves; id 0 is the empty dict. A worker announces each
schema once. After that only leaves that must be pickled, such as strings, need the control channel.
"""

import copy
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.infos import merge_infos
from shmvec.buffers.merges import Merge, plan_merge, run_merge
from shmvec.buffers.schema import ODD, Form, Schema, dissect, field_of, row_form
from shmvec.buffers.tree import Array

#: `ALL`, or an integer array of envs.
Rows = slice | Array
ALL = slice(None)

#: For dicts of scalars: the schema's id, and each field's key, type and memoryview [k]. With no fields, it
#: matches no dict.
_Shortcut = tuple[int, list[tuple[Any, type, Any]]]

_EMPTY = object()
_MOST_SCHEMAS = 1024  # An env whose keys never repeat must not grow a cache without bound.


def _column(data: Array, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A view [rows, *shape] of the field that starts at byte `offset` of each row."""
    size = dtype.itemsize * int(np.prod(shape))
    return data[:, offset : offset + size].view(dtype).reshape(len(data), *shape)


def _same_key(one: Any, other: Any) -> bool:
    return type(one) is type(other) and bool(one == other)


class RecordWriter:
    """A worker's rows of one table."""

    def __init__(self, ids: Array, data: Array, announce: Callable[[Form], None]) -> None:
        self.ids = ids  #: int64 [k]
        self.pickled: dict[int, list[Any]] = {}  #: Leaves that the worker has yet to pickle and send, by row.
        self._data = data
        self._id_words = memoryview(ids)  # type: ignore[arg-type]
        self._width = data.shape[1]
        self._announce = announce
        self._schemas: dict[Form, Schema] = {}
        self._memory = data.reshape(-1).data
        self._flat: dict[tuple[Any, ...], tuple[Schema, _Shortcut]] = {}
        self._shortcuts: list[_Shortcut] = [(0, [])] * len(ids)  # For the last flat dict of each row.
        self._columns: dict[Form, tuple[int, Any]] = {}  # The schema's id, and its `_views`.
        self._last_columns: tuple[int, Any] = 0, []

    def write(self, row: int, value: Any) -> None:
        """Record `value` as it is now: the env may change it afterwards."""
        self.write_each((row,), (value,))
        if row in self.pickled:
            self.pickled[row] = copy.deepcopy(self.pickled[row])

    def write_each(self, rows: Sequence[int], values: Sequence[Any]) -> None:
        """Record values that stay as they are until the order ends."""
        ids, shortcuts = self._id_words, self._shortcuts
        for row, value in zip(rows, values):  # noqa: B905
            if type(value) is not dict:
                self._write_any(row, value)
                continue
            if not value:
                ids[row] = 0
                continue
            schema_id, fields = shortcuts[row]
            if len(value) == len(fields):
                position = 0
                try:
                    for key, leaf in value.items():
                        known, kind, column = fields[position]
                        if type(leaf) is not kind or (key is not known and not _same_key(key, known)):
                            break
                        column[row] = leaf
                        position += 1
                    else:
                        ids[row] = schema_id
                        continue
                except ValueError:  # A huge int.
                    pass
            self._write_dict(row, value)

    def write_columns(self, rows: Rows, columns: Any) -> bool:
        """Record a value for each of `rows`, from an array [n, ...] or nested dicts of such arrays.

        Returns False, having done nothing, unless all are plain numbers that fit in a row.
        """
        if type(columns) is dict and not columns:
            self.ids[rows] = 0
            return True
        form = row_form(columns)
        if form not in self._columns:
            if form is None or len(self._schemas) >= _MOST_SCHEMAS or Schema(form).struct.size > self._width:
                return False
            self._columns[form] = self._schema(form).id, _views(self._data, form, [0])
        self._last_columns = self.ids[rows], views = self._columns[form]
        _store_columns(views, rows, columns)
        return True

    def write_usual_columns(self, columns: Any) -> bool:
        """As `write_columns` for all rows, and faster, if they are just like the last. Else the rows may be
        half written."""
        schema_id, views = self._last_columns
        if not _store_if_alike(views, columns):
            return False
        self.ids[:] = schema_id
        return True

    def as_arrays(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> tuple[int, Array]:
        """For writing arrays in bulk: the entry for `ids`, and the rows uint8 [k, width] for their bytes."""
        return self._schema(("array", dtype.name, shape)).id, self._data

    def _write_dict(self, row: int, value: dict[Any, Any]) -> None:
        """Write a dict of another form than its row's last. If it is flat, expect that form from now on."""
        signature = (*value, *map(type, value), *map(type, value.values()))
        try:
            schema, self._shortcuts[row] = self._flat[signature]
            schema.struct.pack_into(self._memory, row * self._width, *value.values())
            self._id_words[row] = schema.id
        except (KeyError, struct.error):  # A form not seen yet or not flat, or a huge int.
            schema = self._write_any(row, value)
            if schema.flat_keys is not None:
                fields = self._fields(schema, value)
                self._flat[signature] = schema, (schema.id, fields)

    def _write_any(self, row: int, value: Any) -> Schema:
        packed: list[Any] = []
        pickled: list[Any] = []
        form = dissect(value, packed, pickled, self._width)
        schema = self._schemas.get(form)
        if schema is None and len(self._schemas) < _MOST_SCHEMAS:
            schema = self._schema(form)
        if schema is None or schema.struct.size > self._width:
            schema, packed, pickled = self._schema(ODD), [], [value]
        schema.struct.pack_into(self._memory, row * self._width, *packed)
        self._id_words[row] = schema.id
        if pickled:
            self.pickled[row] = pickled
        return schema

    def _fields(self, schema: Schema, value: dict[Any, Any]) -> list[tuple[Any, type, Any]]:
        if "e" in schema.struct.format:  # Memoryviews lack float16.
            return []
        fields, offset = [], 0
        for (key, leaf), code in zip(value.items(), schema.struct.format[1:], strict=True):
            size = struct.calcsize(code)
            items: Any = self._memory[offset : offset + (len(self.ids) - 1) * self._width + size]
            fields.append((key, type(leaf), items.cast(code)[:: self._width // size]))
            offset += size
        return fields

    def _schema(self, form: Form) -> Schema:
        if form not in self._schemas:
            self._announce(form)
            self._schemas[form] = Schema(form)
        return self._schemas[form]


class RecordReader:
    """The parent's view of one table. Everything that it returns is new and the caller's own."""

    def __init__(self, ids: Array, data: Array, schemas: dict[int, Schema]) -> None:
        self.pickled: dict[int, list[Any]] = {}  #: The pickled leaves that last came for each env.
        self._ids, self._data, self._schemas = ids, data, schemas
        self._id_words, self._memory, self._width = ids.data, data.data, data.shape[1]
        self._env_ids = np.arange(len(ids))
        self._mask = np.ones(len(ids), bool)
        self._last: tuple[bytes, Any] = b"", _EMPTY
        self._views: dict[bytes, Any] = {bytes(8): _EMPTY, b"": _EMPTY}
        self._merges: dict[tuple[int, ...], Merge | None] = {}  # By the schemas, in the order of their rows.
        self._items: dict[int, Array] = {}  # By size: the first bytes of each row, as one item.

    def values(self, rows: Rows) -> list[Any]:
        """The values of these envs, with the types that they were written with."""
        ids = self._ids if rows is ALL else self._ids[rows]
        view = self._common_view(ids.tobytes())
        if view is _EMPTY:
            return [{} for _ in range(len(ids))]
        if isinstance(view, np.ndarray) and view.ndim > 1:
            return list(view.copy() if rows is ALL else self._gather(view, rows))
        if type(view) is list and (common := self._schemas[ids.item(0)]).flat_keys is not None:
            # Iterating over a column makes numpy scalars several times as fast as their constructors do.
            columns = [
                column[rows].tolist() if part[0] == "python" else column[rows]
                for (_, _, column), part in zip(view, common.form[2], strict=True)
            ]
            blank = dict.fromkeys(common.flat_keys)
            dicts = [blank.copy() for _ in range(len(ids))]
            for key, column in zip(common.flat_keys, columns, strict=True):
                for each, leaf in zip(dicts, column):  # noqa: B905
                    each[key] = leaf
            return dicts
        return self.each(self._env_ids[rows].tolist())

    def each(self, envs: list[int]) -> list[Any]:
        """As `values`, row by row."""
        ids, schemas, memory, width = self._id_words, self._schemas, self._memory, self._width
        pickled = self.pickled
        return [
            schemas[ids[env]].unpack(memory, env * width, pickled.get(env, ())) if ids[env] else {}
            for env in envs
        ]

    def merged(self, rows: Rows) -> dict[Any, Any]:
        """The dicts of these envs in Gymnasium's layout: an array and a mask for each key."""
        ids = self._ids if rows is ALL else self._ids[rows]
        last_ids, view = self._last
        if (raw := ids.tobytes()) != last_ids:
            view = self._common_view(raw)
            self._last = raw, view
        if view is _EMPTY:
            return {}
        if type(view) is list:
            return _copy_columns(view, rows, self._mask if rows is ALL else self._mask[: len(ids)])
        return self.scattered(self._env_ids[rows], self._env_ids[: len(ids)], len(ids))

    def scattered(self, envs: Array, positions: Array, count: int) -> dict[Any, Any]:
        """As `merged`, for a batch of `count` in which only `positions` have a dict: those of `envs`."""
        ids = self._ids[envs]
        if not np.count_nonzero(ids):
            return {}
        schema_ids = tuple(filter(None, dict.fromkeys(ids.tolist())))
        if (merge := self._merge_of(schema_ids)) is None:
            return merge_infos(dict(zip(positions.tolist(), self.values(envs), strict=True)), count)
        chosen = [(ids == each).nonzero()[0] for each in schema_ids]
        return run_merge(merge, [(envs[at], positions[at]) for at in chosen], count)

    def arrays(self, envs: Array) -> Array | None:
        """The values of these envs as [n, ...], if all are arrays of one shape and dtype."""
        view = self._common_view(self._ids[envs].tobytes())
        return self._gather(view, envs) if isinstance(view, np.ndarray) else None

    def put(self, values: Sequence[Any]) -> None:
        """Write a value for each env, as its worker would. No worker may be writing."""

        def announce(form: Form) -> None:
            schema = Schema(form)
            self._schemas.setdefault(schema.id, schema)

        writer = RecordWriter(self._ids, self._data, announce)
        writer.write_each(range(len(values)), values)
        self.pickled.update(writer.pickled)

    def _merge_of(self, schema_ids: tuple[int, ...]) -> Merge | None:
        if schema_ids not in self._merges:
            if len(self._merges) >= _MOST_SCHEMAS:
                self._merges.clear()
            views = [self._common_view(each.to_bytes(8, sys.byteorder)) for each in schema_ids]
            dicts = enumerate(zip([self._schemas[each].form for each in schema_ids], views, strict=True))
            is_numeric = all(type(view) is list for view in views)
            self._merges[schema_ids] = plan_merge(list(dicts)) if is_numeric else None
        return self._merges[schema_ids]

    def _gather(self, view: Array, rows: Rows) -> Array:
        """`view[rows]`, for a view of whole values. Taking each as one item is several times as fast."""
        if not (size := view.nbytes // len(view)):
            return view[rows]
        if size not in self._items:
            self._items[size] = np.ndarray(len(view), (np.void, size), self._data, 0, self._width)
        items = self._items[size][rows]
        return np.ndarray((len(items), *view.shape[1:]), view.dtype, items)

    def _common_view(self, ids: bytes) -> Any:
        """Views of the fields, if all rows have one schema and it is nothing but numbers."""
        first = ids[:8]
        if ids != first * (len(ids) // 8):
            return None
        if first not in self._views:
            form = self._schemas[int.from_bytes(first, sys.byteorder)].form
            numeric = form[0] == "array" or (form[0] == "dict" and _is_columns(form))
            self._views[first] = _views(self._data, form, [0]) if numeric else None
        return self._views[first]


def _views(data: Array, form: Form, offset: list[int]) -> Any:
    """A view of the field that starts at `offset[0]`; for a dict, a list of (key, mask's key, views)."""
    if form[0] == "dict":
        return [(key, f"_{key}", _views(data, part, offset)) for key, part in zip(*form[1:], strict=True)]
    column = _column(data, offset[0], *field_of(form))
    offset[0] += column[0].nbytes
    return column


def _store_columns(views: Any, rows: Rows, columns: Any) -> None:
    if type(views) is list:
        for key, _, view in views:
            _store_columns(view, rows, columns[key])
    else:
        views[rows] = columns


def _store_if_alike(views: Any, columns: Any) -> bool:
    if type(views) is not list:
        alike = type(columns) is np.ndarray and columns.dtype == views.dtype and columns.shape == views.shape
        if alike:
            views[...] = columns
        return alike
    if type(columns) is not dict or len(columns) != len(views):
        return False
    for key, _, view in views:  # noqa: SIM110
        if not _store_if_alike(view, columns.get(key)):
            return False
    return True


def _is_columns(form: Form) -> bool:
    """Whether merging values of this form is plain copying. Gymnasium keeps np.bool_ as objects."""
    if form[0] == "dict":
        return "final_obs" not in form[1] and all(map(_is_columns, form[2]))
    return form[0] in ("python", "numpy", "array") and form != ("numpy", "bool")


def _copy_columns(views: list[Any], rows: Rows, mask: Array) -> dict[Any, Any]:
    merged: dict[Any, Any] = {}
    for key, mask_key, view in views:
        if type(view) is list:
            merged[key] = _copy_columns(view, rows, mask)
        else:
            merged[key] = view.copy() if rows is ALL else view[rows]
        merged[mask_key] = mask.copy()
    return merged
