"""Asks a policy for a batch of actions, and prepares them for the envs."""

import copy
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from shmvec.buffers.columns import object_array, take_rows
from shmvec.buffers.tree import Array, Leaf, Tree
from shmvec.errors import MismatchError
from shmvec.policy.answers import split_answer, transpose_advice, widen_floats
from shmvec.policy.context import call_with_context
from shmvec.policy.tensors import copy_to_numpy, forward, is_torch_module
from shmvec.policy.torch_policies import TorchPolicy
from shmvec.rollouts.data import PolicyContext


def act(
    policy: Any, policy_id: Hashable, tree: Tree, obs: Any, count: int, context: PolicyContext | None
) -> tuple[Any, dict[str, Any]]:
    """The actions [count, ...] and the extras for `obs`, as copies that the policy cannot change later."""
    if context is not None:
        answer = call_with_context(policy, obs, context, keep_integers=True)
        if callable(answer):
            raise TypeError(
                f"policy {policy_id!r} returned a {type(answer).__name__}, not actions. With context=True a "
                "function is called as policy(obs, ctx); to build a policy from its spaces, pass a class"
            )
    elif is_torch_module(policy):
        answer = forward(policy, obs, keep_integers=True)
    elif isinstance(policy, TorchPolicy):  # It takes one observation at a time.
        answer = [policy(take_rows(obs, row)) for row in range(count)]
    else:
        answer = policy(obs)
    actions, extras = split_answer(answer, tree)
    try:
        extras = {name: _extra(name, value, count, context is not None) for name, value in extras.items()}
        return tree.nest([_column(leaf, leaf.pick(actions), count) for leaf in tree.leaves]), extras
    except MismatchError as error:
        raise MismatchError(f"policy {policy_id!r}, given a batch of {count} observations: {error}") from None


def _extra(name: Any, value: Any, count: int, tuples_nest: bool) -> Any:
    """Unless `tuples_nest`, a tuple is a row for each observation. Shapes cannot tell when `count` is 2."""
    if type(value) is not np.ndarray:
        if isinstance(value, Mapping):
            return {key: _extra(f"{name}[{key!r}]", part, count, tuples_nest) for key, part in value.items()}
        if isinstance(value, tuple) and tuples_nest:
            return tuple(_extra(f"{name}[{index}]", part, count, True) for index, part in enumerate(value))
    column = copy_to_numpy(value)
    if column.shape[:1] != (count,):
        advice = transpose_advice(column.shape, count)
        if isinstance(value, tuple):
            advice = "; a tuple of batches, such as (h, c), needs context=True"
        raise MismatchError(f"the extra {name!r} has shape {column.shape}, not a row for each{advice}")
    return column


def _column(leaf: Leaf, value: Any, count: int) -> Array:
    column = object_array(copy.deepcopy(value)) if leaf.dtype is None else copy_to_numpy(value)
    if column.shape != (count, *leaf.shape):
        raise MismatchError(f"{leaf.name} has shape {column.shape}, but must have {(count, *leaf.shape)}")
    return column if leaf.dtype is None else leaf.cast(widen_floats(column))


def fit_actions(space: Space[Any], actions: Any, rescale: bool, clip: bool) -> Any:
    """Within each Box, map [-1, 1] onto the bounds of floats that have two, then clip to the bounds."""
    if isinstance(space, spaces.Dict):
        return {key: fit_actions(part, actions[key], rescale, clip) for key, part in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fit_actions(*pair, rescale, clip) for pair in zip(space.spaces, actions, strict=True))
    if not isinstance(space, spaces.Box):
        return actions
    if rescale and actions.dtype.kind == "f":
        bounded = space.bounded_below & space.bounded_above
        low, high = np.where(bounded, space.low, -1) / 2, np.where(bounded, space.high, 1) / 2
        actions = (low + high + actions * (high - low)).astype(actions.dtype)
    return np.clip(actions, space.low, space.high) if clip else actions
