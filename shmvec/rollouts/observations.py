"""A rollout's observations, and how they become what the policy sees: normalised, uploaded and stacked."""

from collections.abc import Callable
from copy import deepcopy
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.rollouts.arrays import Cell, StepArrays
from shmvec.rollouts.frames import History, episode_starts, stack
from shmvec.rollouts.inputs import Settings, Start

if TYPE_CHECKING:
    from shmvec.rollouts.scaling import Scaling


class Observations:
    """Leaves go by their index in the tree."""

    def __init__(
        self,
        settings: Settings,
        in_ring: list[Any],
        shape: tuple[int, int],
        start: Start,
        scaling: "Scaling | None",
    ) -> None:
        """`in_ring` has [T + 1, N, ...] for each leaf of a fixed size. `shape` is (T, N)."""
        self._tree, self._device, self._scaling = settings.obs, settings.device, scaling
        self._start, self._stacks = start, settings.frame_stack is not None
        self.pickled = [index for index, column in enumerate(in_ring) if column is None]
        #: [T + 1, N, ...] for each leaf, as the envs gave it.
        self.raw = [np.empty((shape[0] + 1, shape[1]), object) if each is None else each for each in in_ring]
        for column, first in zip(self.raw, start.obs, strict=True):
            column[0] = first
        self.env_ids = np.arange(shape[1])
        if scaling and (start.was_reset or scaling.is_new):
            scaling.count(0, [column[0] for column in self.raw], self.env_ids)
        changed = range(len(in_ring)) if self._device else scaling.leaves if scaling else ()
        self._converted = [index for index in changed if index not in self.pickled]
        #: [T, N, ...] for each converted leaf: what the policy saw.
        self._seen = StepArrays(shape, self._device)
        #: With stacks, [N, k - 1, ...] for each leaf: the frames before step 0, as the policy sees them.
        self._earlier = [self._convert(index, frames) for index, frames in enumerate(start.earlier)]
        self._began = -start.episodes.lengths  # The step at which each env's current episode began.
        #: Whether the observations are one array that the policy sees as it is.
        self.is_array = self._tree.is_leaf and not (self.pickled or scaling or self._device or self._stacks)

    def begin_episodes(self, t: int, env_ids: Array) -> None:
        self._began[env_ids] = t

    def show(self, cell: Cell, t: int | Array, env_ids: Array) -> Any:
        """The newest observations of these envs, for the policy to keep."""
        columns: list[Any] = []
        for index, frames in enumerate(self.raw):
            if index in self._converted:
                self._seen.put((index,), cell, rows := self._convert(index, frames[cell]))
                frames = self._seen[index,]
            elif index in self.pickled:
                rows = tuple(deepcopy(frames[cell]))
            elif not self._stacks:
                rows = frames[cell].copy()
            if self._stacks:
                steps = np.broadcast_to(t, len(env_ids))
                rows = stack(frames, self._earlier[index], steps, env_ids, self._began[env_ids])
            columns.append(rows)
        return self._tree.nest(columns)

    def convert_all(self) -> None:
        """For a rollout whose policy ran elsewhere, with these same statistics. It can be repeated."""
        for index in self._converted:
            if (index,) not in self._seen:
                self._seen[index,] = self._convert(index, self.raw[index][:-1])

    def at(self, t: Array, env: Array, is_first: Array) -> list[Array]:
        """Raw observations, or stacks of them, as a new array for each leaf."""
        if not self._stacks:
            return [_copy(column[t, env]) for column in self.raw]
        began = episode_starts(is_first, self._start.episodes.lengths)[t, env]
        return [
            stack(x, first, t, env, began) for x, first in zip(self.raw, self._start.earlier, strict=True)
        ]

    def last(self, is_first: Array) -> tuple[Any, list[Array], list[Array]]:
        """The rollout's `next_obs`, and the `obs` and `earlier` of the next `Start`. They share nothing."""
        obs = [_copy(column[-1]) for column in self.raw]
        if not self._stacks:
            return self.as_seen([*map(_copy, obs)]), obs, []
        stacks = self.at(np.full(len(self.env_ids), len(is_first) - 1), self.env_ids, is_first)
        return self.as_seen(stacks), obs, [each[:, :-1].copy() for each in stacks]

    def as_seen(self, columns: list[Array]) -> Any:
        """Raw leaves as the policy would see them now, nested. Those that need no change are not copied."""
        return self._tree.nest([self._convert(index, column) for index, column in enumerate(columns)])

    def hand_out(self, lend: Callable[[int], Array]) -> Any:
        """The rollout's `obs`. `lend(leaf)` gives a leaf that is in the ring."""
        return self._tree.nest(
            [
                self._seen[i,] if i in self._converted else column[:-1] if i in self.pickled else lend(i)
                for i, column in enumerate(self.raw)
            ]
        )

    def history(self, is_first: Array) -> History | None:
        if not self._stacks:
            return None
        return History(self._tree.nest(self._earlier), episode_starts(is_first, self._start.episodes.lengths))

    def _convert(self, index: int, rows: Array) -> Any:
        if self._scaling and index in self._scaling.leaves:
            rows = self._scaling.scale(index, rows)
        return self._device.upload(rows) if self._device else rows


def _copy(rows: Array) -> Array:
    return deepcopy(rows) if rows.dtype.kind == "O" else rows.copy()
