"""Gymnasium's `NormalizeObservation` and `NormalizeReward`.

They add one sample to their running statistics by the formula for a batch. A single finite sample is its own
mean, and has no variance, so those terms drop out. Every other operation stays, in the same order.
"""

from collections.abc import Callable
from math import isfinite, sqrt
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray

from shmvec.envs.accelerate.known import Known, accelerates, find
from shmvec.envs.accelerate.methods import Methods, finish_step
from shmvec.envs.accelerate.ufuncs import FLAGS, operand


def _statistics(module: str) -> list[str]:
    names = (
        "RunningMeanStd.update",
        "RunningMeanStd.update_from_moments",
        "update_mean_var_count_from_moments",
    )
    return [f"{module}:{name}" for name in names]


_NEW, _OLD = "gymnasium.wrappers.utils", "gymnasium.wrappers.normalize"

OBSERVATION = Known(
    "gymnasium.wrappers.stateful_observation:NormalizeObservation",
    ["observation", *_statistics(_NEW)],
    ["d0d480bf1140"],
)
REWARD = Known(
    "gymnasium.wrappers.stateful_reward:NormalizeReward",
    ["step", "gymnasium.core:Wrapper.step", *_statistics(_NEW)],
    ["81cac020e380"],
)
OLD_OBSERVATION = Known(f"{_OLD}:NormalizeObservation", ["normalize", *_statistics(_OLD)], ["42be3e80d501"])
OLD_REWARD = Known(f"{_OLD}:NormalizeReward", ["step", "normalize", *_statistics(_OLD)], ["3abb3a827500"])

_FLOAT32, _FLOAT64 = np.dtype(float32), np.dtype(float64)
#: The dtypes of a sample, a mean and a variance for which the statistics keep theirs.
_STABLE = {(np.dtype(code), _FLOAT64, _FLOAT64) for code in "bhilBHILfd"} | {(_FLOAT32,) * 3}
_DOUBLES = {float, float64}
_NUMBERS = {float, float64, float32, int, np.int64}
_ONE = float64(1)  # A product with it is the cheapest way to a float64.


@accelerates(OBSERVATION)
def _normalize_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    standardize = _standardizer(find(f"{_NEW}:RunningMeanStd"))

    def observation(self: Any, observation: Any) -> Any:
        result = standardize(self.obs_rms, observation, self.epsilon) if self._update_running_mean else None
        return type(self).observation(self, observation) if result is None else np.asarray(result, float32)

    return {"observation": observation}


@accelerates(OLD_OBSERVATION)
def _old_normalize_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    standardize = _standardizer(find(f"{_OLD}:RunningMeanStd"))

    def normalize(self: Any, obs: Any) -> Any:
        single = type(obs) is ndarray and obs.shape[:1] == (1,)
        result = standardize(self.obs_rms, obs[0], self.epsilon) if single else None
        return type(self).normalize(self, obs) if result is None else result[None]

    return {"normalize": normalize}


@accelerates(REWARD)
def _normalize_reward(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    stock = find(f"{_NEW}:RunningMeanStd")

    def step(self: Any, action: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        value = _next_return(self.discounted_reward, self.gamma, reward, terminated)
        scale = _scale(self.return_rms, stock, value, self.epsilon, self._update_running_mean)
        if scale is None:
            return finish_step(self, action, result)
        self.discounted_reward = returns = np.empty(1)
        returns[0] = value
        return obs, reward / scale, terminated, truncated, info

    return {"step": step}


@accelerates(OLD_REWARD)
def _old_normalize_reward(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    stock = find(f"{_OLD}:RunningMeanStd")

    def step(self: Any, action: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        if self.is_vector_env or "normalize" in self.__dict__:
            return finish_step(self, action, result)
        value = _next_return(self.returns, self.gamma, reward, terminated)
        if (scale := _scale(self.return_rms, stock, value, self.epsilon, True)) is None:
            return finish_step(self, action, result)
        self.returns = returns = np.empty(1)
        returns[0] = value
        # In numpy 1, an array of float32 stays that, where a float32 by itself would not.
        reward = (np.array([reward]) / scale)[0] if type(reward) is float32 else reward / scale
        return obs, reward, terminated, truncated, info

    return {"step": step}


def _standardizer(stock: Any) -> Callable[[Any, Any, Any], Any]:
    """`standardize(rms, sample, epsilon)` adds a sample to the statistics, and returns it standardised.

    For operands that are not the usual ones it changes nothing, and returns None.
    """
    counts = {dtype: (np.zeros((), dtype), np.zeros((), dtype)) for dtype in (_FLOAT32, _FLOAT64)}

    def standardize(rms: Any, sample: Any, epsilon: Any) -> Any:
        if type(rms) is not stock or len(rms.__dict__) != 3:  # A fourth attribute may be a method.
            return None
        mean, var, count = rms.mean, rms.var, rms.count
        if not (
            type(sample) is type(mean) is type(var) is ndarray
            and (shape := sample.shape) == mean.shape == var.shape != ()
            and (sample.dtype, dtype := mean.dtype, var.dtype) in _STABLE
            and type(count) is type(epsilon) is float
            and 0.0 < count < 1e30
            and 0.0 < epsilon < 1e4
        ):
            return None
        short = len(shape) == 1 and shape[0] < 50
        if not (isfinite(sum(sample.tolist())) if short else 0 not in np.isfinite(sample).tobytes()):
            return None
        before, after = counts[dtype]  # See `operand`.
        before[()], after[()] = count, count + 1.0
        delta = sample - mean
        spread = np.square(delta)
        spread *= before
        spread /= after
        var = var * before
        var += spread
        var /= after
        delta /= after
        mean = mean + delta
        rms.mean, rms.var, rms.count = mean, var, count + 1.0
        result = sample - mean
        result /= np.sqrt(var + operand(epsilon, dtype))
        return result

    return standardize


def _next_return(returns: Any, gamma: Any, reward: Any, terminated: Any) -> float:
    """The discounted return after this step; NaN for operands that are not the usual ones."""
    if not (
        type(returns) is ndarray
        and returns.shape == (1,)
        and returns.dtype.char == "d"
        and type(gamma) in _NUMBERS
        and type(terminated) in FLAGS
        and type(reward) in _NUMBERS
        and -1e15 < (gain := float(reward)) < 1e15
    ):
        return np.nan
    earlier: float = returns.item()
    return earlier * float(gamma) * (0.0 if terminated else 1.0) + gain


def _scale(rms: Any, stock: Any, value: float, epsilon: Any, update: Any) -> float64 | None:
    """What to divide a reward by, after adding `value` to the statistics if `update`.

    None, with the statistics as they were, unless they are float64 and all stays finite.
    """
    if type(rms) is not stock or len(rms.__dict__) != 3:
        return None
    mean, var, count = rms.mean, rms.var, rms.count
    if not (
        type(mean) is type(var) is float64
        and type(epsilon) in _DOUBLES
        and type(count) is float
        and count > 0.0
    ):
        return None
    mean, var, total = float(mean), float(var), count + 1.0
    delta = value - mean
    if update:
        mean, var = mean + delta / total, (var * count + delta * delta * count / total) / total
    padded = var + float(epsilon)
    if not (isfinite(delta + mean + padded) and padded > 0.0):
        return None
    if update:
        rms.mean, rms.var, rms.count = _ONE * mean, _ONE * var, total
    return _ONE * sqrt(padded)
