"""What a rollout holds, and the bookkeeping that needs no worker."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.columns import object_array
from shmvec.buffers.tree import Array, Tree
from shmvec.policy.answers import split_answer


@dataclass(frozen=True, eq=False)
class Rollout:
    """T steps of N envs. Every array is contiguous, and the caller's to keep and to change.

    Row t says: the policy saw `obs[t]` and chose `actions[t]`, which gave `rewards[t]` and the flags. If that
    ended an episode, `obs[t + 1]` begins the next. Observations and actions are nested as their spaces are,
    and a leaf of no fixed size is an array of objects. A slice of `obs` keeps the whole rollout's shared
    memory in use, so copy what you keep for long.

    Attributes:
        obs: [T, N, ...] in the space's dtype, or float32 where it is normalised.
        actions: [T, N, ...] in the policy's dtype.
        rewards, raw_rewards: float64 [T, N], with and without normalisation.
        terminated, truncated: bool [T, N].
        restarted: bool [T, N]: the env was rebuilt, so the action had no effect. Such a row is truncated.
        extras: By name, [T, N, ...] for each array that the policy returned beside its actions.
        next_obs: [N, ...]: what follows the last step, and begins the next rollout.
        final_obs: [K, ...]: the last observation of each episode that was truncated and not terminated.
        final_index: int64 (t [K], env [K]) of those steps. It indexes any [T, N] array.
        episode_returns: float64 [E]: the raw, undiscounted return of each episode that ended in this rollout,
            other than by a restart.
        episode_lengths: int64 [E]. Steps in earlier rollouts count too.
        episode_index: int64 (t [E], env [E]) of their last steps.
    """

    obs: Any  #: [T, N, ...]: the memory that the workers wrote, or float32 where it is normalised.
    actions: Any  #: [T, N, ...], in the policy's dtype.
    rewards: Array  #: float64 [T, N], scaled if there is a normaliser.
    terminated: Array  #: bool [T, N]
    truncated: Array  #: bool [T, N]
    restarted: Array  #: bool [T, N]: the worker was replaced, so the step is truncated and never ran.
    extras: dict[Any, Array]  #: [T, N, ...] for each array that the policy returned beside its actions.
    next_obs: Any  #: [N, ...]: what follows the last step, and begins the next rollout.
    final_obs: Any  #: [K, ...]: the last observations of the episodes truncated and not terminated.
    final_index: tuple[Array, Array]  #: int64 (t [K], env [K]) of those steps, in order.
    raw_rewards: Array  #: float64 [T, N], as the envs gave them.
    episode_returns: Array  #: float64 [E]: raw, of each episode that ended here other than by a restart.
    episode_lengths: Array  #: int64 [E]: steps of earlier rollouts count too.
    episode_index: tuple[Array, Array]  #: int64 (t [E], env [E]) of their last steps, in order.


class PolicyContext(NamedTuple):
    """The second argument of a policy that acts for n envs. It may keep or change all of it.

    Attributes:
        env_ids: int64 [n]: the env of each row.
        is_first: bool [n]: the observation begins an episode, so recurrent state should be cleared.
        infos: Those that came with the observations, in Gymnasium's layout. Where `is_first`, the reset's.
    """

    env_ids: Array  #: int64 [n]
    is_first: Array  #: bool [n]: whether the observation begins an episode.
    infos: dict[Any, Any]  #: Those that came with the observations, in Gymnasium's layout.


class Episodes(NamedTuple):
    """The return and the length, so far, of some episodes."""

    returns: Array  #: float64
    lengths: Array  #: int64

    def advanced(self, rewards: Array, ends: tuple[Array, Array]) -> tuple["Episodes", "Episodes"]:
        """Add `rewards` [T, N] to the running episodes [N]. Returns those that end and those that run on.

        `ends` is (t [E], env [E]) of the steps that end an episode, in order.
        """
        steps, env_ids = ends
        total, began = self.returns.copy(), -self.lengths
        returns, starts = np.empty(len(steps)), np.empty(len(steps), np.int64)
        edges = steps.searchsorted(np.arange(len(rewards) + 1))
        bounds, start = edges.tolist(), 0
        for t in np.flatnonzero(np.diff(edges)).tolist():
            _add_in_order(total, rewards[start : t + 1])
            start, first, last = t + 1, bounds[t], bounds[t + 1]
            envs = env_ids[first:last]
            returns[first:last], starts[first:last] = total[envs], began[envs]
            total[envs], began[envs] = 0.0, start
        _add_in_order(total, rewards[start:])
        return Episodes(returns, steps + 1 - starts), Episodes(total, len(rewards) - began)


def _add_in_order(total: Array, rewards: Array) -> None:
    """Add `rewards` [k, N] to `total` [N] step by step, so that a return rounds as in a serial loop."""
    if len(rewards) > 4 and len(total) < 256:  # `accumulate` goes down each column, which is slow for many.
        total[:] = np.add.accumulate(np.concatenate([total[None], rewards]))[-1]
    else:
        for row in rewards:
            total += row


class PolicyOutputs:
    """What the policy has returned in one rollout, as arrays [T, N, ...]."""

    def __init__(self, tree: Tree, shape: tuple[int, int]) -> None:
        self._tree, self._shape = tree, shape
        self._pickled = {index for index, leaf in enumerate(tree.leaves) if leaf.dtype is None}
        self._actions: dict[int, Array] = {}
        self.extras: dict[Any, Array] = {}
        self.usual: Array | None = None  #: The actions, if they are one plain array and there are no extras.

    def actions(self) -> Any:
        return self._tree.nest([self._actions[index] for index in range(len(self._tree.leaves))])

    def split(self, output: Any) -> tuple[list[Any], Mapping[Any, Any]]:
        """A column for each leaf of the actions, with tensors fetched, and the extras."""
        if type(output) is np.ndarray and self._tree.is_leaf:
            return [output], {}
        actions, extras = split_answer(output, self._tree)
        columns = [leaf.pick(actions) for leaf in self._tree.leaves]
        return [as_array(column) if is_tensor(column) else column for column in columns], extras

    def store(self, t: int, envs: slice, columns: Sequence[Any], extras: Mapping[Any, Any]) -> None:
        """Keep checked action columns, and check and keep the extras. Storing again overwrites."""
        self.usual = None
        if t == 0 and envs.start == 0:  # A failed first try must not fix the extras and dtypes of the next.
            self._actions, self.extras = {}, {}
        elif extras.keys() != self.extras.keys():
            raise ValueError(
                f"the policy returned the extras {list(extras)}, but {list(self.extras)} earlier in this "
                "rollout; return the same each time, or call reset to drop the unfinished rollout"
            )
        for index, column in enumerate(columns):
            if index in self._pickled:
                column = object_array([None] * self._count(envs) if column is None else deepcopy(column))
            self._put(self._actions, index, t, envs, np.asarray(column))
        for name, value in extras.items():
            array = as_array(value)
            row_shape = self.extras[name].shape[2:] if name in self.extras else array.shape[1:]
            expected = (self._count(envs), *row_shape)
            if array.shape != expected:
                raise ValueError(
                    f"the policy's extra {name!r} has shape {array.shape}, but must have {expected}: "
                    "a row for each env, alike at every step"
                )
            self._put(self.extras, name, t, envs, array)
        if self._tree.is_leaf and not self._pickled and not extras:
            self.usual = self._actions[0]

    def _count(self, envs: slice) -> int:
        return len(range(self._shape[1])[envs])

    def _put(self, arrays: dict[Any, Array], name: Any, t: int, envs: slice, rows: Array) -> None:
        if (array := arrays.get(name)) is None:
            arrays[name] = array = np.zeros((*self._shape, *rows.shape[1:]), rows.dtype)
        elif rows.dtype != array.dtype:  # Say, an int at first and a fraction now.
            arrays[name] = array = array.astype(np.result_type(array.dtype, rows.dtype), copy=False)
        array[t, envs] = rows
