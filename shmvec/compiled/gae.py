"""Generalised advantage estimation."""

import math
import numbers
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.buffers.tree import Array
from shmvec.compiled.cached import cached_kernel


def gae(
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    final_values: Any,
    *,
    gamma: float,
    lam: float,
) -> tuple[Array, Array]:
    """Generalised advantage estimation for T steps of N envs. The inputs are arrays or tensors.

    Nothing crosses the end of an episode, and a terminated episode is worth nothing afterwards. The sums are
    taken in float64. A wrong shape is a `ValueError`.

    Further axes, such as those of agents, players or objectives, are estimated each by itself. The rewards
    and all three kinds of values must have the same ones.

    Args:
        rewards: [T, N, ...].
        values: [T, N, ...]: the value of each observation that the policy saw.
        next_values: [N, ...]: the value of the observations that follow the last step.
        terminated, truncated: bool [T, N], which holds for all entries of an env; or shaped as the rewards.
        final_values: [T, N, ...]: the value of an episode's last observation. It is read only where truncated
            and not terminated, and may be NaN elsewhere.
        gamma: The discount, from 0 to 1.
        lam: GAE's lambda, from 0 to 1.

    Returns:
        Advantages, and returns (advantages plus `values`). Both are new arrays [T, N, ...]: float64 if
            `values` is, else float32.
    """
    gamma, lam = check_discount("gamma", gamma), check_discount("lam", lam)
    rewards, values = as_array(rewards), as_array(values)
    if len(shape := rewards.shape) < 2:
        raise ValueError(f"rewards must be [T, N], but has shape {shape}; for one env, use rewards[:, None]")
    if 2 <= values.ndim < rewards.ndim:
        raise ValueError(
            f"rewards has shape {shape}, but values has {values.shape}; give a value for each entry of a "
            "reward, or reduce the rewards to one number first"
        )
    dtype = np.float64 if values.dtype == np.float64 else np.float32
    flat = shape[0], math.prod(shape[1:])  # To the kernel, each entry is an env of its own.
    advantages, returns = np.empty(shape, dtype), np.empty(shape, dtype)
    _sweep(
        _checked("rewards", rewards, shape, np.float64).reshape(flat),
        _checked("values", values, shape, dtype).reshape(flat),
        _checked("next_values", next_values, shape[1:], np.float64).reshape(flat[1]),
        _flags("terminated", terminated, shape).reshape(flat),
        _flags("truncated", truncated, shape).reshape(flat),
        _checked("final_values", final_values, shape, np.float64).reshape(flat),
        gamma,
        lam,
        advantages.reshape(flat),
        returns.reshape(flat),
    )
    return advantages, returns


def check_discount(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)


def _checked(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """The kernel checks no bounds, and is compiled anew for each dtype and layout."""
    array = as_array(value)
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but must have {shape} to go with the rewards")
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return np.ascontiguousarray(array, dtype)


def _flags(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    flags = as_array(value)
    if flags.ndim == 2 < len(shape):
        return _checked(name, flags, shape[:2], bool).repeat(math.prod(shape[2:]), axis=1)
    return _checked(name, flags, shape, bool)


@cached_kernel
def _sweep(
    rewards: Array,
    values: Array,
    next_values: Array,
    terminated: Array,
    truncated: Array,
    final_values: Array,
    gamma: float,
    lam: float,
    advantages: Array,
    returns: Array,
) -> None:
    steps, envs = rewards.shape
    later_value, later_advantage = next_values.copy(), np.zeros(envs)
    for t in range(steps - 1, -1, -1):
        for env in range(envs):
            # Branches rather than masks: what is not read may be NaN.
            if terminated[t, env]:
                future = 0.0
            elif truncated[t, env]:
                future = final_values[t, env]
            else:
                future = later_value[env] + lam * later_advantage[env]
            returns[t, env] = target = rewards[t, env] + gamma * future
            advantages[t, env] = later_advantage[env] = target - values[t, env]
            later_value[env] = values[t, env]
