"""The spaces of other libraries as Gymnasium's. They go by their attributes, so none is imported."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from shmvec.errors import MismatchError


class Opaque(spaces.Space[Any]):
    """Stands for a space that Gymnasium has no equal of. Its values do not go through shared memory."""

    def __init__(self, original: Any = None) -> None:
        super().__init__()
        self.original = original

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        return (getattr(self.original, "sample", None) or self.original.generate_value)()

    def contains(self, x: Any) -> bool:
        return not hasattr(self.original, "contains") or bool(self.original.contains(x))

    def __repr__(self) -> str:
        return f"Opaque({self.original!r})"


def as_space(space: Any, name: str) -> spaces.Space[Any]:
    """A space of gym or one shaped like it, or a nest of dm_env specs. Keys keep their order."""
    if isinstance(space, spaces.Space):
        return space
    # Namedtuples that stand for one space are told from nests by their fields, so these come first.
    if hasattr(space, "nvec"):
        return spaces.MultiDiscrete(space.nvec, getattr(space, "dtype", np.int64))
    if hasattr(space, "num_values"):
        return discrete(int(space.num_values), 0, getattr(space, "dtype", None))
    if hasattr(space, "n"):
        if getattr(space, "shape", None):
            return spaces.MultiBinary(space.n)
        return discrete(int(space.n), int(getattr(space, "start", 0)), getattr(space, "dtype", None))
    if getattr(space, "shape", None) is not None and hasattr(space, "dtype"):
        low = getattr(space, "low", getattr(space, "minimum", None))
        high = getattr(space, "high", getattr(space, "maximum", None))
        return array_space(space, low, high)
    parts = getattr(space, "spaces", space)
    if isinstance(parts, Mapping):
        return spaces.Dict([(key, as_space(part, f"{name}[{key!r}]")) for key, part in parts.items()])
    if isinstance(parts, list | tuple):
        return spaces.Tuple([as_space(part, f"{name}[{index}]") for index, part in enumerate(parts)])
    if hasattr(space, "sample"):
        return Opaque(space)
    raise MismatchError(f"{name} is {space!r}, but must be a space of Gymnasium or gym, or a dm_env spec")


def discrete(n: int, start: int, dtype: Any) -> spaces.Space[Any]:
    """A Discrete whose values have `dtype`. It is int64 if `dtype` cannot hold `n`, which Gymnasium needs."""
    dtype = np.dtype(dtype if np.issubdtype(dtype, np.integer) and n <= np.iinfo(dtype).max else np.int64)
    try:
        return spaces.Discrete(n, start=start, dtype=dtype)
    except TypeError:  # Older versions take no dtype, but batch by the attribute.
        space = spaces.Discrete(n, start=start)
        space.dtype = dtype
        return space


def array_space(like: Any, low: Any = None, high: Any = None) -> spaces.Space[Any]:
    """A Box with the `shape` and `dtype` of `like`. A bound that is None is the dtype's own."""
    shape, dtype = tuple(like.shape), np.dtype(like.dtype)
    if dtype.kind not in "biuf":
        return Opaque(like)
    least: float
    most: float
    if dtype.kind in "iu":
        least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    else:
        least, most = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    bounds = least if low is None else low, most if high is None else high
    low, high = (np.full(shape, bound, dtype) for bound in bounds)
    return spaces.Box(low, high, shape, dtype.type)
