"""An env's `reward_space`, and the option `clip_rewards`."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from shmvec.buffers.rewards import RewardReader
from shmvec.buffers.tree import Array
from shmvec.envs.access import layers
from shmvec.envs.block import EnvSpec

#: Keys of a spec's metadata: the env's `reward_space`, and whether its steps are sure to give such rewards.
_REWARD_SPACE, _GIVES_VECTORS = "shmvec/reward_space", "shmvec/gives_vectors"


def reward_metadata(env: Any) -> dict[str, Any]:
    """Empty, unless the outermost `reward_space` among the env's layers is of two or more numbers."""
    stack = list(layers(env))
    for depth, layer in enumerate(stack):
        if isinstance(space := _own_reward_space(layer), gymnasium.Space):
            # An env that has `reward_dim` too follows MO-Gymnasium's interface.
            is_sure = hasattr(layer, "reward_dim") and all(map(_keeps_reward_shape, stack[:depth]))
            return {_REWARD_SPACE: space, _GIVES_VECTORS: is_sure} if math.prod(space.shape or ()) > 1 else {}
    return {}


def _own_reward_space(layer: Any) -> Any:
    """Older wrappers forward any name, with a warning, so this goes past `__getattr__`."""
    try:
        return object.__getattribute__(layer, "reward_space")
    except Exception:  # It may be a property that is not ready, in an env that has no use for it.
        return None


def _keeps_reward_shape(wrapper: Any) -> bool:
    module = getattr(getattr(type(wrapper), "step", None), "__module__", None) or ""
    return module.startswith("gymnasium.") and not isinstance(wrapper, gymnasium.RewardWrapper)


def common_reward_space(specs: Sequence[EnvSpec]) -> gymnasium.Space[Any] | None:
    """That of env 0, if every env has one of its shape."""
    first: gymnasium.Space[Any] | None = specs[0].metadata.get(_REWARD_SPACE)
    if first is None:
        return None
    shapes = {getattr(spec.metadata.get(_REWARD_SPACE), "shape", None) for spec in specs}
    return first if len(shapes) == 1 else None


def reward_reader(specs: Sequence[EnvSpec], cast: bool) -> RewardReader | None:
    """None unless the envs have a common reward space. With `cast`, vectors take its floating-point dtype."""
    space: Any = common_reward_space(specs)
    if space is None:
        return None
    dtype = space.dtype if cast and np.dtype(space.dtype).kind == "f" else np.float64
    return RewardReader(space.shape, dtype, len(specs), all(spec.metadata[_GIVES_VECTORS] for spec in specs))


def without_reward_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key not in (_REWARD_SPACE, _GIVES_VECTORS)}


def reward_bound(clip_rewards: Any) -> float | None:
    """True stands for 1, and False for no bound."""
    if not (isinstance(clip_rewards, numbers.Real | np.bool_) and float(clip_rewards) >= 0):
        raise ValueError(f"clip_rewards must be True, False or a positive bound, not {clip_rewards!r}")
    return float(clip_rewards) or None


def clipped(rewards: Array, bound: float | None) -> Array:
    return rewards if bound is None else rewards.clip(-bound, bound)
