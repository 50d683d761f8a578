"""The named values that a compiled env keeps, as numpy records."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np

from shmvec.buffers.tree import Array

RESERVED = {*dir(gymnasium.Env), "observation_space", "action_space"}


def record_of(what: str, values: Mapping[str, Any]) -> Array:
    """An array of one record, whose fields take their dtypes, shapes and contents from `values`."""
    if not isinstance(values, Mapping):
        raise TypeError(f'{what} must be a dict of names to values, such as {{"x": 0.0}}, not {values!r}')
    arrays = {name: np.asarray(value) for name, value in values.items()}
    for name, array in arrays.items():
        if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_") or name in RESERVED:
            raise ValueError(
                f"{what} cannot have a field {name!r}; use an identifier that does not start with an "
                "underscore and is no attribute of gymnasium.Env"
            )
        if not is_numeric(array.dtype) or not array.size:
            raise TypeError(
                f"{what}[{name!r}] must be a bool, an int, a float or an array of those, not {values[name]!r}"
            )
    arrays = arrays or {"_": np.zeros((), np.uint8)}  # numba cannot index records of no size.
    record = np.zeros(1, np.dtype([(name, a.dtype, a.shape) for name, a in arrays.items()], align=True))
    for name, array in arrays.items():
        record[name] = array
    return record


def is_numeric(dtype: np.dtype[Any]) -> bool:
    """Whether numba computes with it."""
    return dtype.kind in "biu" or dtype in (np.float32, np.float64)


def names_of(records: Array) -> list[str]:
    return [name for name in records.dtype.names or () if name != "_"]


def assign(records: Array, row: int, name: str, value: Any) -> None:
    """Set one field. Floats may round; any other change of value is an error, and nothing is broadcast."""
    column, array = records[name], np.asarray(value)
    if array.shape == column.shape[1:] and array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            cast = array.astype(column.dtype)
        if column.dtype.kind == "f" or (cast == array).all():
            column[row] = cast
            return
    raise ValueError(f"{name} holds {column.dtype} of shape {column.shape[1:]}, which {value!r} does not fit")


def boxed(dtype: np.dtype[Any], shape: tuple[int, ...]) -> np.dtype[Any]:
    """A record around one array. That makes the shape part of the type, and so a constant to LLVM."""
    return np.dtype([("value", dtype, shape)], align=True)
