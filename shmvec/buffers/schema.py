"""Schemas: the form of a nested value, learnt at run time, and how that form packs into bytes.

A form is plain data. Its leaves name their exact type, so a value comes back as it went in:

    ("dict", keys, forms)    ("tuple", forms)    ("none",)    ("python", struct code)
    ("numpy", dtype name)    ("array", dtype name, shape)     ("odd",), a leaf that is pickled
"""

import hashlib
import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

Form = tuple[Any, ...]
ODD: Form = ("odd",)

_PYTHON_CODES: dict[type, str] = {bool: "?", int: "q", float: "d"}
_NUMPY_CODES = {
    "bool": "?", "float16": "e", "float32": "f", "float64": "d",
    "int8": "b", "int16": "h", "int32": "i", "int64": "q",
    "uint8": "B", "uint16": "H", "uint32": "I", "uint64": "Q",
}  # fmt: skip
_DTYPE_NAMES = {np.dtype(name): name for name in _NUMPY_CODES}
_SCALAR_FORMS: dict[type, Form] = {kind: ("python", code) for kind, code in _PYTHON_CODES.items()} | {
    dtype.type: ("numpy", name) for dtype, name in _DTYPE_NAMES.items()
}
_KEY_TYPES = {str, int}
_LONGEST_TUPLE = 64


def dissect(value: Any, packed: list[Any], pickled: list[Any], largest: int) -> Form:
    """The form of `value`. Its leaves are appended to `packed`, or to `pickled` if they have no fixed
    size or are arrays of more than `largest` bytes."""
    kind = type(value)
    if kind in _SCALAR_FORMS and (kind is not int or -(1 << 63) <= value < 1 << 63):
        packed.append(value)
        return _SCALAR_FORMS[kind]
    if kind is np.ndarray and value.dtype in _DTYPE_NAMES and value.nbytes <= largest:
        packed.append(value.tobytes())
        return "array", _DTYPE_NAMES[value.dtype], value.shape
    if kind is dict and _KEY_TYPES.issuperset(map(type, value)):
        forms = [dissect(part, packed, pickled, largest) for part in value.values()]
        return "dict", tuple(value), tuple(forms)
    if kind is tuple and len(value) <= _LONGEST_TUPLE:
        return "tuple", tuple([dissect(part, packed, pickled, largest) for part in value])
    if value is None:
        return ("none",)
    pickled.append(value)
    return ODD


def row_form(columns: Any) -> Form | None:
    """The form of one row of an array [n, ...], or of nested dicts of them. None if anything else is among
    them, or if they are not plain numbers."""
    if type(columns) is dict:
        forms = tuple(map(row_form, columns.values()))
        packs = None not in forms and _KEY_TYPES.issuperset(map(type, columns))
        return ("dict", tuple(columns), forms) if packs else None
    if type(columns) is not np.ndarray or (name := _DTYPE_NAMES.get(columns.dtype)) is None:
        return None
    if columns.ndim > 1:
        return "array", name, columns.shape[1:]
    return _SCALAR_FORMS[bool] if name == "bool" else ("numpy", name)


class Schema:
    """A form, with an id that is its hash, so that workers agree on ids without talking."""

    def __init__(self, form: Form) -> None:
        self.form = form
        self.id = int.from_bytes(hashlib.blake2b(repr(form).encode(), digest_size=7).digest()) + 1
        self.struct = struct.Struct("=" + "".join(_codes(form)))
        #: The keys, if this is a dict of Python scalars or numpy scalars and nothing else.
        self.flat_keys = form[1] if form[0] == "dict" and all(map(_is_scalar, form[2])) else None
        self._needs_no_rebuilding = self.flat_keys is not None and all(f[0] == "python" for f in form[2])

    def unpack(self, memory: Any, offset: int, pickled: Iterable[Any]) -> Any:
        if self.form[0] == "array":
            return np.ndarray(self.form[2], self.form[1], memory, offset).copy()
        packed = self.struct.unpack_from(memory, offset)
        if self._needs_no_rebuilding:
            return dict(zip(self.form[1], packed, strict=True))
        return _rebuild(self.form, iter(packed), iter(pickled))


def field_of(form: Form) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """The dtype and shape in which a "python", "numpy" or "array" leaf is packed."""
    if form[0] == "python":
        return np.dtype({"?": bool, "q": np.int64, "d": np.float64}[form[1]]), ()
    return np.dtype(form[1]), form[2] if form[0] == "array" else ()


def _is_scalar(form: Form) -> bool:
    return form[0] in ("python", "numpy")


def _codes(form: Form) -> Iterator[str]:
    if form[0] == "python":
        yield form[1]
    elif form[0] == "numpy":
        yield _NUMPY_CODES[form[1]]
    elif form[0] == "array":
        yield f"{math.prod(form[2]) * np.dtype(form[1]).itemsize}s"
    elif form[0] in ("dict", "tuple"):
        for part in form[-1]:
            yield from _codes(part)


def _rebuild(form: Form, packed: Iterator[Any], pickled: Iterator[Any]) -> Any:
    match form[0]:
        case "python":
            return next(packed)
        case "numpy":
            return np.dtype(form[1]).type(next(packed))
        case "array":
            return np.ndarray(form[2], form[1], next(packed)).copy()
        case "dict":
            return {key: _rebuild(part, packed, pickled) for key, part in zip(form[1], form[2], strict=True)}
        case "tuple":
            return tuple([_rebuild(part, packed, pickled) for part in form[1]])
        case "odd":
            return next(pickled)
    return None
