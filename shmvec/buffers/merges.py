"""Merges packed infos of several forms column by column, with the result that `merge_infos` would give.

Forms differ in most batches of a real env, since a reset and the end of an episode have other keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.schema import Form
from shmvec.buffers.tree import Array

#: The number of a group of rows that share a form; that form; and its views: a column [N, ...] for a leaf,
#: and a list of (key, mask's key, views) for a dict.
Part = tuple[int, tuple[Form, Any]]


class _Key(NamedTuple):
    key: Any
    mask_key: str
    groups: tuple[int, ...]  #: Those that have it.
    columns: list[Array]  #: For each of those, if it is a leaf.
    inner: "Merge"  #: Otherwise.


Merge = list[_Key]


def plan_merge(dicts: Sequence[Part]) -> Merge | None:
    """None if the values of a key differ in dtype or shape. `dicts` come in the order of their first rows."""
    by_key: dict[Any, list[Part]] = {}
    for group, (form, views) in dicts:
        for part, (key, _, view) in zip(form[2], views, strict=True):
            by_key.setdefault(key, []).append((group, (part, view)))
    merge = Merge()
    for key, parts in by_key.items():
        groups, views = tuple(group for group, _ in parts), [view for _, (_, view) in parts]
        if len({_kind(*value) for _, value in parts}) > 1:
            return None
        if type(views[0]) is not list:
            merge.append(_Key(key, f"_{key}", groups, views, []))
        elif (inner := plan_merge(parts)) is None:
            return None
        else:
            merge.append(_Key(key, f"_{key}", groups, [], inner))
    return merge


def _kind(form: Form, view: Any) -> Any:
    return "dict" if form[0] == "dict" else (form[0] == "array", view.dtype, view.shape)


def run_merge(merge: Merge, rows: Sequence[tuple[Array, Array]], count: int) -> dict[Any, Any]:
    """`rows` has each group's envs, and their positions in a batch of `count`."""
    merged: dict[Any, Any] = {}
    masks: dict[tuple[int, ...], Array] = {}
    for key, mask_key, groups, columns, inner in merge:
        if columns:
            merged[key] = values = np.zeros((count, *columns[0].shape[1:]), columns[0].dtype)
            for group, column in zip(groups, columns):  # noqa: B905
                envs, positions = rows[group]
                values[positions] = column[envs]
        else:
            merged[key] = run_merge(inner, rows, count)
        if groups not in masks:
            masks[groups] = mask = np.zeros(count, bool)
            for group in groups:
                mask[rows[group][1]] = True
        merged[mask_key] = masks[groups].copy()
    return merged
