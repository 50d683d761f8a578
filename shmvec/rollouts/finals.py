"""Reads final observations, which come as the envs returned them, into arrays of the space's dtypes."""

import contextlib
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array, Leaf, Tree
from shmvec.errors import MismatchError
from shmvec.rollouts.inputs import Source


def read_finals(source: Source, tree: Tree, env_ids: Array) -> list[Array]:
    """[n, ...] for each leaf."""
    if tree.is_leaf:
        batch = source.final_obs.arrays(env_ids)
        if batch is not None and _fits(batch, tree.leaves[0]):  # Thousands of compiled envs can end at once.
            return [batch]
    values = source.final_obs.values(env_ids)
    return [_column(leaf, env_ids + source.first_env, values) for leaf in tree.leaves]


def _fits(batch: Array, leaf: Leaf) -> bool:
    return leaf.dtype is not None and batch.dtype == leaf.dtype and batch.shape[1:] == leaf.shape


def _column(leaf: Leaf, env_ids: Array, observations: list[Any]) -> Array:
    if not leaf.path and leaf.dtype is not None:
        with contextlib.suppress(ValueError):  # They are ragged, which the loop below reports.
            if _fits(batch := np.array(observations), leaf):
                return batch
    column = np.empty((len(env_ids), *leaf.shape), object if leaf.dtype is None else leaf.dtype)
    for row, obs in enumerate(observations):
        try:
            column[row] = leaf.pick(obs) if leaf.dtype is None else leaf.conform(leaf.pick(obs))
        except MismatchError as error:
            raise MismatchError(f"env {env_ids[row]}: the final {error}") from None
    return column
