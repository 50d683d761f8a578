"""What a collector hands out: the rollout, and the policy's context."""

import functools
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.columns import map_leaves
from shmvec.buffers.tree import Array
from shmvec.errors import UsageError
from shmvec.rollouts.arrays import blank
from shmvec.rollouts.frames import History, stack

_NOT_RECORDED = cast(Any, None)


@dataclass(frozen=True, eq=False)
class Rollout:
    """T steps of N envs. Every array is contiguous, and the caller's to keep and to change.

    Row t says: the policy saw `obs[t]` and chose `actions[t]`, which gave `rewards[t]` and the flags. If that
    ended an episode, `obs[t + 1]` begins the next. Observations and actions are nested as their spaces are,
    and a leaf of no fixed size is an array of objects. A slice of `obs` keeps the whole rollout's shared
    memory in use, so copy what you keep for long.

    That memory is used again once no array, slice or tensor refers to it. So collecting in a loop needs the
    memory of two rollouts, or of one with `del rollout` before the next call. Each call gives back any more,
    except one spare of up to 16 MiB. Shared memory costs file descriptors, so once 16 rollouts are held,
    further ones are private copies.

    With a `device`, the observations, actions and extras are tensors there. With multi-agent envs, the
    actions, rewards, `terminated`, `truncated` and `episode_returns` are dicts with such an array for each
    agent. With vector rewards, `rewards`, `raw_rewards` and `episode_returns` end in the axes of the envs'
    `reward_space`. A rollout that release 0.1.0 pickled has None for `is_first`, `next_infos` and
    `episode_infos`.

    Attributes:
        obs: [T, N, ...] in the space's dtype, or float32 where it is normalised. With `frame_stack`, it holds
            the newest frame of each stack.
        actions: [T, N, ...] in the policy's dtype.
        rewards, raw_rewards: float64 [T, N], with and without normalisation.
        terminated, truncated: bool [T, N].
        restarted: bool [T, N]: the env was rebuilt, so the action had no effect. Such a row is truncated. Its
            reward is 0, and its `final_obs` is its own observation. If a worker is replaced during
            `in_workers`, it is row 0, since the replacement fills its columns again.
        is_first: bool [T, N]: `obs[t]` begins an episode.
        extras: Nested as the policy returned them beside its actions, with arrays [T, N, ...].
        infos: For each of the collector's `info_keys`, what step t returned: [T, N, ...], with a bool mask
            [T, N] under "_key". Where an episode ends it is that step's info, not the reset's.
        next_obs: [N, ...]: what follows the last step, and begins the next rollout. With `frame_stack`, this
            and `final_obs` are whole stacks.
        next_infos: The infos that came with `next_obs`, with all their keys, as `PolicyContext` has them.
        final_obs: [K, ...]: the last observation of each episode that was truncated and not terminated.
        final_index: int64 (t [K], env [K]) of those steps, in order. It indexes any [T, N] array.
        episode_returns: float64 [E]: the undiscounted return of each episode that ended in this rollout,
            other than by a restart. Episodes and rewards are those of the env's outermost wrapper.
        episode_lengths: int64 [E]. Steps in earlier rollouts count too.
        episode_index: int64 (t [E], env [E]) of their last steps, in order.
        _last_infos, _history: Private. They serve `episode_infos` and `stacked`.
    """

    obs: Any
    actions: Any
    rewards: Any
    terminated: Any
    truncated: Any
    restarted: Array
    extras: dict[Any, Any]
    next_obs: Any
    final_obs: Any
    final_index: tuple[Array, Array]
    raw_rewards: Any
    episode_returns: Any
    episode_lengths: Array
    episode_index: tuple[Array, Array]
    _: KW_ONLY
    is_first: Array = _NOT_RECORDED
    infos: dict[Any, Any] = field(default_factory=dict)
    next_infos: dict[Any, Any] = _NOT_RECORDED
    #: Empty if all are. Compiled envs end so many episodes that a dict for each would slow `collect`.
    _last_infos: list[dict[Any, Any]] = field(default=_NOT_RECORDED, repr=False)
    _history: History | None = field(default=None, repr=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"infos": {}} | state)  # Release 0.1.0 had none.

    @functools.cached_property
    def episode_infos(self) -> list[dict[Any, Any]]:
        """The info of the last step of each episode in `episode_index`, as the env returned it."""
        if self._last_infos == []:
            return [{} for _ in range(len(self.episode_lengths))]
        return self._last_infos

    def padded_final_obs(self) -> Any:
        """`final_obs` in new arrays [T, N, ...], with zeros at all other steps, or None for objects.

        Their shape is the same in every rollout, so a jitted critic compiles once.
        """

        def padded(finals: Any) -> Any:
            shape = (*self.restarted.shape, *finals.shape[1:])
            array = finals.new_zeros(shape) if is_tensor(finals) else blank(shape, finals.dtype)
            array[self.final_index] = finals
            return array

        return map_leaves(padded, self.final_obs)

    def stacked(self, t: Any, env: Any) -> Any:
        """The stacks that the policy saw, as new arrays [n, frame_stack, ...] with the oldest frame first.

        Args:
            t, env: Integers [n]: the step and the env of each. As indices do, they may be negative and of any
                shapes that broadcast, which then take the place of n.

        Raises:
            UsageError: The collector had no `frame_stack`.
        """
        if self._history is None:
            raise UsageError("stacked needs a collector with frame_stack; without one, use obs[t, env]")
        indices = np.broadcast_arrays(as_array(t), as_array(env))
        if any(index.size and index.dtype.kind not in "iu" for index in indices):
            raise TypeError("t and env must be integers; for a mask, use stacked(*mask.nonzero())")
        steps, envs = (
            np.arange(size)[index.ravel().astype(np.int64)]
            for size, index in zip(self.restarted.shape, indices, strict=True)
        )
        began = self._history.began[steps, envs]

        def stacks(frames: Any, earlier: Any) -> Any:
            flat = stack(frames, earlier, steps, envs, began)
            return flat.reshape(*indices[0].shape, *flat.shape[1:])

        return map_leaves(stacks, self.obs, self._history.earlier)


class PolicyContext(NamedTuple):
    """The second argument of a policy that acts for n envs. It may keep or change all of it.

    `EpisodeSampler` gives one without the batch axis. In a `WorkerSet`, each agent of an env has an id.

    Attributes:
        env_ids: int64 [n]: the env of each row.
        is_first: bool [n]: the observation begins an episode, so recurrent state should be cleared.
        infos: Those that came with the observations, in Gymnasium's layout. Where `is_first`, the reset's.
    """

    env_ids: Array
    is_first: Array
    infos: dict[Any, Any]
