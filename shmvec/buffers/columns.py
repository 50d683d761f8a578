"""Batches that are nested in dicts and tuples, with an array [n, ...] for each leaf."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array, Tree


def map_leaves(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the matching leaves of values that are nested alike."""
    if isinstance(first, dict):
        return {key: map_leaves(function, first[key], *(each[key] for each in others)) for key in first}
    if isinstance(first, tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def object_array(values: Any) -> Array:
    """An array [n] of these n values, even if they are themselves sequences."""
    return np.fromiter(values, object, len(values))


def array_leaves(tree: Tree, batch: Any) -> list[Array]:
    """The leaves of a stepper's batch as arrays. Its tuples, for leaves of no fixed size, become object
    arrays.
    """
    return [
        object_array(leaf.pick(batch)) if leaf.dtype is None else leaf.pick(batch) for leaf in tree.leaves
    ]


def blank(tree: Tree, count: int) -> Any:
    return tree.nest(
        [np.zeros((count, *leaf.shape), object if leaf.dtype is None else leaf.dtype) for leaf in tree.leaves]
    )


def join(batches: Sequence[Any]) -> Any:
    """Batches that are nested alike as one new batch."""
    return map_leaves(lambda *columns: np.concatenate(columns), *batches)


def take_rows(batch: Any, rows: Any) -> Any:
    return map_leaves(lambda column: column[rows], batch)


def put_rows(batch: Any, rows: Any, values: Any) -> None:
    map_leaves(lambda column, value: column.__setitem__(rows, value), batch, values)
