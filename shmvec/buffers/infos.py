"""Merges the infos of single envs into Gymnasium's dict of arrays, without cutting any value."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array

_PYTHON_NUMBERS = (bool, int, float)


def merge_infos(infos: Mapping[int, Any], count: int) -> dict[Any, Any]:
    """For each key, an array of `count` rows and a mask under "_key". `infos` maps rows to dicts."""
    by_key: dict[Any, dict[int, Any]] = {}
    for row, info in infos.items():
        for key, value in info.items():
            by_key.setdefault(key, {})[row] = value
    merged: dict[Any, Any] = {}
    for key, values in by_key.items():
        if key == "final_obs":
            merged[key] = object_column(values, count)
        elif all(isinstance(value, dict) for value in values.values()):
            merged[key] = merge_infos(values, count)
        else:
            merged[key] = _column(values, count)
        merged[f"_{key}"] = mask_of(values, count)
    return merged


def mask_of(rows: Collection[int], count: int) -> Array:
    mask = np.zeros(count, bool)
    mask[list(rows)] = True
    return mask


def object_column(values: Mapping[int, Any], count: int) -> Array:
    """An object array with `values` in their rows and None elsewhere."""
    column = np.empty(count, object)
    for row, value in values.items():
        column[row] = value
    return column


def _column(values: dict[int, Any], count: int) -> Array:
    """A zero-filled numeric array if one holds every value exactly, else an object array."""
    items = list(values.values())
    kinds = set(map(type, items))
    if all(kind in _PYTHON_NUMBERS or issubclass(kind, np.number) for kind in kinds):
        dtypes = {np.dtype(kind) for kind in kinds}
    elif all(issubclass(kind, np.ndarray) for kind in kinds) and len({item.shape for item in items}) == 1:
        dtypes = {item.dtype for item in items}
    else:
        return object_column(values, count)
    if len(dtypes) > 1 and any(dtype.kind not in "biufc" for dtype in dtypes):
        return object_column(values, count)
    try:
        block = np.array(items, np.result_type(*dtypes))
    except OverflowError:
        return object_column(values, count)
    if len(dtypes) > 1 and not all(map(_survived, items, block)):
        return object_column(values, count)
    column = np.zeros((count, *block.shape[1:]), block.dtype)
    column[list(values)] = block
    return column


def _survived(value: Any, promoted: Any) -> bool:
    """Only a 64-bit integer can suffer from promotion, and Python compares those with floats exactly."""
    original = np.asarray(value)
    return original.dtype.kind not in "iuO" or bool(original.tolist() == promoted.tolist())
