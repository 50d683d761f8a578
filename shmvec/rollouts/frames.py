"""Stacks of the last k observations, built from frames that are each stored once."""

from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.tree import Array


class History(NamedTuple):
    """What a rollout needs beside its own frames."""

    earlier: Any  #: Nested as the space is: [N, k - 1, ...], the frames before step 0, oldest first.
    began: Array  #: int64 [T, N]: the step at which the episode began. It is negative in an earlier rollout.


def stack(frames: Any, earlier: Any, t: Array, env: Array, began: Array) -> Any:
    """The new array or tensor [n, k, ...] whose newest frames are `frames[t, env]`.

    An episode's first frame stands in for those before it, as in Gymnasium's `FrameStackObservation`.

    Args:
        frames: [T, N, ...]
        earlier: [N, k - 1, ...]
        t, env, began: int64 [n]
    """
    steps = np.maximum(t[:, None] + np.arange(-earlier.shape[1], 1), began[:, None])
    stacks = frames[np.maximum(steps, 0), env[:, None]]
    rows, places = (steps < 0).nonzero()
    if len(rows):
        stacks[rows, places] = earlier[env[rows], steps[rows, places]]
    return stacks


def episode_starts(is_first: Array, lengths: Array) -> Array:
    """`History.began` for these flags [T, N], and the lengths [N] of the episodes before the first step."""
    return np.maximum.accumulate(np.where(is_first, np.arange(len(is_first))[:, None], -lengths))
