"""The worker's side of sampling and evaluating: seeded resets, and one policy playing one episode."""

import copy
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.tree import Leaf, Tree
from shmvec.envs.block import as_reward
from shmvec.episodes.exploration import Explorer
from shmvec.episodes.infos import own_info
from shmvec.errors import MismatchError
from shmvec.policy.answers import widen_floats
from shmvec.policy.context import call_with_context
from shmvec.policy.randomness import Streams
from shmvec.policy.torch_seeding import run_seeding_torch
from shmvec.rollouts.data import PolicyContext
from shmvec.workers.session import Session

T = TypeVar("T")


class Trees(NamedTuple):
    obs: Tree
    actions: Tree


class Played(NamedTuple):
    """An episode of T steps as lists. Nothing in them is shared with the env or the policy, but `info`."""

    obs: list[Any]  #: T + 1; or only the last.
    actions: list[Any]  #: T; or none.
    rewards: list[float]
    terminated: bool
    truncated: bool
    info: Any  #: Of the last step.


def with_env(session: Session, row: int, name: str, function: Callable[[Any], T]) -> T:
    """`function(env)`. What it raises names the env, and `name` for what was being done."""

    def run(env: Any) -> T:
        try:
            return function(env) if "torch" in sys.modules else run_seeding_torch(function, env)
        except Exception as error:
            error.add_note(f"In {name}.")
            raise

    return session.apply([row], run, [()])[0]  # type: ignore[no-any-return]


def seeded_reset(env: Any, streams: Streams) -> tuple[Any, Any]:
    """Seed all that an env may draw from, reset it, and return its observation and info."""
    streams.seed_surroundings(env, "reset")
    result = env.reset(seed=streams.env_seed)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise MismatchError(f"reset must return (observation, info), but returned a {type(result).__name__}")
    return result


def play(
    env: Any,
    policy: Callable[..., Any],
    obs: Any,
    trees: Trees,
    beat: Callable[[], None],
    *,
    max_steps: int | None,
    explore: Explorer | None = None,
    record: bool = True,
    context: PolicyContext | None = None,
) -> Played:
    """Play from `obs`, which the env's reset has just returned, to the end.

    Given the `context` of that observation, the policy gets one with each.
    """
    keep_obs, as_action = _keeper(trees.obs, _copy), _keeper(trees.actions, _as_action)
    keep_action = _keeper(trees.actions, _copy)
    step, observations, actions, rewards = env.step, [], [], list[float]()
    terminated = truncated = False
    # The commonest types skip the calls, which would cost a small policy some percent.
    flat, takes_int = trees.obs.is_leaf, trees.actions.shape == ("array", "int64", ())
    while not (terminated or truncated or len(rewards) == max_steps):
        if record:  # Copies, since the policy and the env may write into what they get, or gave.
            observations.append(obs.copy() if type(obs) is np.ndarray and flat else keep_obs(obs))
        action = policy(obs) if context is None else call_with_context(policy, obs, context)
        if not (takes_int and type(action) is int):
            action = as_action(action)
        if explore is not None:
            action = explore(action)
        if record:
            actions.append(action if type(action) is int else keep_action(action))
        obs, reward, terminated, truncated, info = step(action)
        rewards.append(reward if type(reward) is float else as_reward(reward))
        if context is not None and not (terminated or truncated):
            context = context_of(info, is_first=False)
        beat()
    observations.append(keep_obs(obs))
    return Played(observations, actions, rewards, bool(terminated), bool(truncated or not terminated), info)


def own_obs(tree: Tree, obs: Any) -> Any:
    """A copy of one observation, checked against its space."""
    parts = [leaf.pick(obs) for leaf in tree.leaves]
    checked = (
        part if leaf.dtype is None else leaf.conform(part)
        for leaf, part in zip(tree.leaves, parts, strict=True)
    )
    return tree.nest([copy.deepcopy(part) for part in checked])


def context_of(info: Any, *, is_first: bool) -> PolicyContext:
    """Without a batch axis, as the observation is. Each copy of the policy sees one env, which is env 0."""
    return PolicyContext(np.int64(0), np.bool_(is_first), own_info(info))  # type: ignore[arg-type]


def stack_obs(tree: Tree, values: Sequence[Any]) -> Any:
    """`tree.stack`, but quick where nothing needs converting."""
    try:
        columns = _columns(tree, values)
    except ValueError:
        return tree.stack(values)  # It says which leaf is ragged.
    for leaf, column in zip(tree.leaves, columns, strict=True):
        if leaf.dtype is not None and (column.dtype != leaf.dtype or column.shape[1:] != leaf.shape):
            return tree.stack(values)
    return tree.nest(columns)


def stack_actions(tree: Tree, values: Sequence[Any]) -> Any:
    """Floats keep the precision in which the env got them; the rest take their space's dtype."""
    return tree.nest([
        column if leaf.dtype is None or leaf.dtype.kind == "f" else leaf.cast(column)
        for leaf, column in zip(tree.leaves, _columns(tree, values), strict=True)
    ])  # fmt: skip


def _columns(tree: Tree, values: Sequence[Any]) -> list[Any]:
    columns = [values if tree.is_leaf else [leaf.pick(value) for value in values] for leaf in tree.leaves]
    return [
        tuple(column) if leaf.dtype is None else np.array(column)
        for leaf, column in zip(tree.leaves, columns, strict=True)
    ]


def _keeper(tree: Tree, convert: Callable[[Leaf, Any], Any]) -> Callable[[Any], Any]:
    """A function that converts each leaf of one value."""
    leaves = tree.leaves
    if tree.is_leaf:
        return functools.partial(convert, leaves[0])
    return lambda value: tree.nest([convert(leaf, leaf.pick(value)) for leaf in leaves])


def _copy(leaf: Leaf, value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.copy()
    return value if type(value) is int else copy.deepcopy(value)


def _as_action(leaf: Leaf, value: Any) -> Any:
    """The env's own copy of what a policy returned, as numpy. Its shape is checked, and never its bounds."""
    dtype = leaf.dtype
    if dtype is None:
        return copy.deepcopy(value)
    if type(value) is int and not leaf.shape and dtype.kind == "i":
        return value
    if type(value) is not np.ndarray and is_tensor(value):
        value = as_array(value)
    if type(value) is np.ndarray and value.shape == leaf.shape and value.dtype.kind == dtype.kind == "f":
        return value.copy()
    if dtype.kind == "f" and hasattr(value, "dtype"):
        value = widen_floats(as_array(value))
    try:
        array = leaf.conform(value)
    except MismatchError as error:
        raise MismatchError(
            f"the policy's {error}. A policy returns one action for one observation; to draw it from a "
            "module's outputs, use shmvec.torch_policy"
        ) from None
    if dtype.kind == "f":
        given = np.array(value)
        return given if given.dtype.kind == "f" else array
    return array.copy() if leaf.shape else array[()]  # A scalar, since envs use those as keys.
