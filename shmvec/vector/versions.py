"""What the installed version of Gymnasium expects of a vector env, where versions differ."""

import enum
from typing import TYPE_CHECKING, Any

import gymnasium
import numpy as np

from shmvec.buffers.infos import mask_of, merge_infos, object_column
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.stepping.results import InfoStyle, Tables, merged_infos

_VERSION = tuple(int(part) for part in gymnasium.__version__.split(".")[:2])

#: Gymnasium 0.29, whose vector envs have another constructor and another layout of infos.
LEGACY = _VERSION < (1, 0)

if TYPE_CHECKING or _VERSION >= (1, 1):
    from gymnasium.vector import AutoresetMode as AutoresetMode
else:

    class AutoresetMode(enum.Enum):
        """Stands in for the enum of later versions, so that every mode is there under each of them."""

        NEXT_STEP = "NextStep"
        SAME_STEP = "SameStep"
        DISABLED = "Disabled"


def _legacy_infos(tables: Tables, rows: Rows, terminated: Array, truncated: Array) -> dict[Any, Any]:
    """Only numbers are merged. Dicts and arrays stay as each env gave them, in object arrays."""
    count = len(terminated)
    infos = tables.info.merged(rows)
    if nested := [
        key for key, column in infos.items() if not (type(column) is np.ndarray and column.ndim == 1)
    ]:
        singles = list(enumerate(tables.info.values(rows)))
        for key in nested:
            infos[key] = object_column({row: info[key] for row, info in singles if key in info}, count)
    if finals := tables.finals(rows, terminated, truncated):
        for key, values in ("final_observation", finals.obs), ("final_info", finals.infos):
            by_row = dict(zip(finals.positions, values, strict=True))
            if isinstance(values[0], int | float | np.number):  # The observations of a Discrete space.
                infos |= merge_infos({row: {key: value} for row, value in by_row.items()}, count)
            else:
                infos[key], infos[f"_{key}"] = object_column(by_row, count), mask_of(by_row, count)
    return infos


read_infos: InfoStyle = _legacy_infos if LEGACY else merged_infos

#: How `set_attr` chooses among an env's wrappers.
if LEGACY:
    set_attribute = access.set_on_outermost
elif _VERSION < (1, 1):
    set_attribute = access.set_on_owner
else:
    set_attribute = access.set_on_owner_or_outermost
