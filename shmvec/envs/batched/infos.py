"""Takes apart the infos of a native vector env: a dict with a column for each key, and maybe a mask."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.records import Rows
from shmvec.errors import MismatchError

#: Where a SameStep env puts the last observation and info of an episode. The second name is Gymnasium 0.29's.
_FINAL_OBS, _FINAL_INFO = ("final_obs", "final_observation"), "final_info"
_FINAL_KEYS = {key for name in (*_FINAL_OBS, _FINAL_INFO) for key in (name, f"_{name}")}


def full_columns(infos: Any, count: int, rows: Rows) -> dict[Any, Any] | None:
    """These rows of `infos` without masks, if each key has an array with a value for every one of them."""
    if type(infos) is not dict:
        return None
    columns: dict[Any, Any] = {}
    for key, column in infos.items():
        if type(column) is dict:
            columns[key] = column = full_columns(column, count, rows)
            if column is None:
                return None
        elif type(column) is not np.ndarray or column.shape[:1] != (count,):
            return None
        elif not _is_mask(key, infos):
            columns[key] = column[rows]
        elif not column[rows].all():
            return None
    return columns


def info_of(infos: Any, count: int, row: int) -> dict[Any, Any]:
    """The info of one of `count` envs. A value that is no column belongs to every env."""
    if isinstance(infos, list | tuple) and len(infos) == count:
        return dict(infos[row])
    if not isinstance(infos, Mapping):
        raise MismatchError(f"the infos must be a dict of arrays, but are a {type(infos).__name__}")
    return {
        key: _value_of(column, count, row)
        for key, column in infos.items()
        if not _is_mask(key, infos) and ((mask := infos.get(f"_{key}")) is None or mask[row])
    }


def split_finals(infos: Any, count: int, rows: Sequence[int]) -> tuple[Any, list[tuple[Any, Any]]]:
    """The infos of a SameStep env without its finals, and the last observation and info of these envs."""
    finals = {key: infos[key] for key in _FINAL_KEYS if key in infos}
    pairs = []
    for row in rows:
        final = info_of(finals, count, row)
        if not (found := [final[key] for key in _FINAL_OBS if key in final]):
            raise MismatchError(
                'the env says that its autoreset mode is SameStep, but ended an episode with no "final_obs" '
                "in its infos"
            )
        pairs.append((found[0], final.get(_FINAL_INFO, {})))
    return {key: column for key, column in infos.items() if key not in finals} if finals else infos, pairs


def _is_mask(key: Any, infos: Mapping[Any, Any]) -> bool:
    return isinstance(key, str) and key[:1] == "_" and key[1:] in infos


def _value_of(column: Any, count: int, row: int) -> Any:
    if isinstance(column, Mapping):
        return info_of(column, count, row)
    shape = (len(column),) if isinstance(column, list | tuple) else getattr(column, "shape", ())
    if tuple(shape[:1]) != (count,):
        return column
    value = column[row]
    return bool(value) if type(value) is np.bool_ else value  # Only Python's bools merge into a bool array.
