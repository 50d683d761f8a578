"""The option `clip_rewards`."""

import numbers
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array


def reward_bound(clip_rewards: Any) -> float | None:
    """True stands for 1, and False for no bound."""
    if not (isinstance(clip_rewards, numbers.Real | np.bool_) and float(clip_rewards) >= 0):
        raise ValueError(f"clip_rewards must be True, False or a positive bound, not {clip_rewards!r}")
    return float(clip_rewards) or None


def clipped(rewards: Array, bound: float | None) -> Array:
    return rewards if bound is None else rewards.clip(-bound, bound)
