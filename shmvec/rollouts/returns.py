"""The returns and lengths of episodes, which run on from one rollout to the next."""

from typing import NamedTuple

import numpy as np

from shmvec.buffers.tree import Array


class Episodes(NamedTuple):
    """The return and the length, so far, of some episodes."""

    returns: Array  #: float64 [n], with more axes for agents or vector rewards.
    lengths: Array  #: int64 [n]

    def advanced(self, rewards: Array, ends: tuple[Array, Array]) -> tuple["Episodes", "Episodes"]:
        """Add `rewards` [T, N, ...] to the running episodes. Returns those that end and those that run on.

        `ends` is (t [E], env [E]) of the steps that end an episode, in order.
        """
        steps, env_ids = ends
        total, began = self.returns.copy(), -self.lengths
        returns, starts = np.empty((len(steps), *total.shape[1:])), np.empty(len(steps), np.int64)
        bounds, start = steps.searchsorted(np.arange(len(rewards) + 1)).tolist(), 0
        for t in [t for t in range(len(rewards)) if bounds[t] != bounds[t + 1]]:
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
