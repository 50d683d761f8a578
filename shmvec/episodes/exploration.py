"""Random discrete actions, and Ornstein-Uhlenbeck noise on continuous ones."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from shmvec.buffers.tree import Array, Tree

#: Takes the policy's action, and returns the one that the env gets.
Explorer = Callable[[Any], Any]


@dataclass(frozen=True, eq=False)
class OUNoise:
    """Ornstein-Uhlenbeck noise on continuous actions, for `EpisodeSampler`.

    The noise x starts each episode at `mu`, and before each action moves by `theta * (mu - x) + sigma *
    normal()`. The env gets `action + x`, clipped to its space. Each argument is a finite number, or an array
    of the action's shape.

    Args:
        mu: The value that the noise returns to.
        theta: How fast it returns, from 0 to 2.
        sigma: The scale of each random move; not negative.
    """

    mu: ArrayLike = 0.0
    theta: ArrayLike = 0.15
    sigma: ArrayLike = 0.2

    def __post_init__(self) -> None:
        for name, least, most in ("mu", -np.inf, np.inf), ("theta", 0, 2), ("sigma", 0, np.inf):
            value = np.asarray(getattr(self, name))
            numbers = value.dtype.kind in "iuf" and np.isfinite(value).all()
            if not (numbers and ((least <= value) & (value <= most)).all()):
                raise ValueError(
                    f"{name} must be finite, from {least} to {most}, not {getattr(self, name)!r}"
                )


def check_noise(noise: OUNoise, space: Any) -> None:
    if not (isinstance(space, spaces.Box) and np.dtype(space.dtype).kind == "f"):
        raise ValueError(f"noise needs a Box of floats, but the action space is {space}; use epsilon instead")
    for name, value in vars(noise).items():
        if np.shape(value) not in ((), space.shape):
            raise ValueError(
                f"the noise's {name} has shape {np.shape(value)}, but actions have {space.shape}"
            )


def check_epsilon(epsilon: Any) -> float:
    if epsilon is None:
        return 0.0
    number = np.asarray(epsilon)
    if number.shape or number.dtype.kind not in "iuf" or not 0 <= number <= 1:
        raise ValueError(f"epsilon must be a number from 0 to 1, or None, not {epsilon!r}")
    return float(epsilon)


def is_continuous(actions: Tree) -> bool:
    return all(leaf.dtype is not None and leaf.dtype.kind == "f" for leaf in actions.leaves)


def check_discrete(actions: Tree) -> None:
    for leaf in actions.leaves:
        if leaf.dtype is None or leaf.dtype.kind == "f":
            raise ValueError(
                f"epsilon picks random discrete actions, but this env's {leaf.name} is not discrete; "
                "for continuous actions, make the sampler with noise=OUNoise()"
            )


def random_actions(space: spaces.Space[Any], epsilon: float, seed: int) -> tuple[Explorer, float]:
    """One episode's explorer, and the rate that it drew."""
    rng = np.random.default_rng(seed)
    rate = rng.uniform(epsilon / 3, 3 * epsilon)
    if isinstance(space, spaces.Discrete):
        start, count = int(space.start), int(space.n)
        return lambda action: start + int(rng.integers(count)) if rng.random() < rate else action, rate
    space = copy.deepcopy(space)  # The env may draw from its own.
    space.seed(int(rng.integers(1 << 31)))
    return lambda action: space.sample() if rng.random() < rate else action, rate


def noisy_actions(space: spaces.Box, noise: OUNoise, seed: int) -> Explorer:
    """One episode's explorer. The sum is clipped to the space, and keeps the action's dtype."""
    rng = np.random.default_rng(seed)
    mu, theta, sigma = (np.asarray(each, np.float64) for each in (noise.mu, noise.theta, noise.sigma))
    state = np.full(space.shape, mu)

    def explore(action: Array) -> Array:
        state[...] += theta * (mu - state) + sigma * rng.standard_normal(space.shape)
        return np.minimum(np.maximum(action + state, space.low), space.high).astype(action.dtype)  # type: ignore[no-any-return]

    return explore
