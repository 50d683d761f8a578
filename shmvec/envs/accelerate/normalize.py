"""Gymnasium's `NormalizeObservation` and `NormalizeReward`.

They add one sample to their running statistics by the formula for a batch. A single finite sample is its own
mean, and has no variance, so those terms drop out. Every other operation stays, in the same order.
"""

from math import isfinite, sqrt
from typing import Any

import numpy as np
from numpy import float32, float64, ndarray

from shmvec.envs.accelerate.known import Known, accelerates, find
from shmvec.envs.accelerate.methods import Methods, finish_step
from shmvec.envs.accelerate.ufuncs import FLAGS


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
_REWARDS = {float, float64, float32, int, np.int64}


@accelerates(OBSERVATION)
def _normalize_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    stock = find(f"{_NEW}:RunningMeanStd")

    def observation(self: Any, observation: Any) -> Any:
        rms = self.obs_rms
        if self._update_running_mean and _add_array(rms, stock, observation):
            return float32((observation - rms.mean) / np.sqrt(rms.var + self.epsilon))
        return type(self).observation(self, observation)

    return {"observation": observation}


@accelerates(OLD_OBSERVATION)
def _old_normalize_observation(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    stock = find(f"{_OLD}:RunningMeanStd")

    def normalize(self: Any, obs: Any) -> Any:
        rms = self.obs_rms
        if type(obs) is ndarray and obs.shape[:1] == (1,) and _add_array(rms, stock, obs[0]):
            return (obs - rms.mean) / np.sqrt(rms.var + self.epsilon)
        return type(self).normalize(self, obs)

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
        self.discounted_reward = np.array([value])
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
        self.returns = np.array([value])
        # As an array, since numpy 1 gives a float32 array another result type than a float32.
        return obs, (np.array([reward]) / scale)[0], terminated, truncated, info

    return {"step": step}


def _add_array(rms: Any, stock: Any, sample: Any) -> bool:
    """Add a sample to the statistics, or return False and leave them as they are."""
    if type(rms) is not stock or len(rms.__dict__) != 3:  # A fourth attribute may be a method.
        return False
    mean, var, count = rms.mean, rms.var, rms.count
    if not (
        type(sample) is type(mean) is type(var) is ndarray
        and sample.shape == mean.shape == var.shape != ()
        and (sample.dtype, mean.dtype, var.dtype) in _STABLE
        and type(count) is float
        and 0 < count < 1e30
        and 0 not in np.isfinite(sample).tobytes()
    ):
        return False
    # A ufunc takes twice as long with a Python number as with an array of no dimensions.
    before, after = np.array(count, mean.dtype), np.array(count + 1, mean.dtype)
    delta = sample - mean
    rms.mean, rms.var = mean + delta / after, (var * before + np.square(delta) * before / after) / after
    rms.count = count + 1
    return True


def _next_return(returns: Any, gamma: Any, reward: Any, terminated: Any) -> float:
    """The discounted return after this step; NaN for operands that are not the usual ones."""
    if (
        type(returns) is ndarray
        and returns.shape == (1,)
        and returns.dtype == _FLOAT64
        and type(gamma) in _REWARDS
        and type(terminated) in FLAGS
        and type(reward) in _REWARDS
        and -(2**53) < float(reward) < 2**53
    ):
        return returns.item() * float(gamma) * (0.0 if terminated else 1.0) + float(reward)  # type: ignore[no-any-return]
    return np.nan


def _scale(rms: Any, stock: Any, value: float, epsilon: Any, update: Any) -> float64 | None:
    """What to divide a reward by, after adding `value` to the statistics if `update`.

    None, with the statistics as they were, unless they are float64 scalars and all stays finite.
    """
    if type(rms) is not stock or len(rms.__dict__) != 3:
        return None
    mean, var, count = rms.mean, rms.var, rms.count
    if not (
        type(mean) is type(var) is float64
        and type(count) is float
        and type(epsilon) in _DOUBLES
        and count > 0
    ):
        return None
    mean, var, delta = float(mean), float(var), value - float(mean)
    if update:
        total = count + 1
        mean, var = mean + delta / total, (var * count + delta * delta * count / total) / total
    padded = var + float(epsilon)
    if not (isfinite(delta + mean + padded) and padded > 0):
        return None
    if update:
        rms.mean, rms.var, rms.count = float64(mean), float64(var), total
    return float64(sqrt(padded))
