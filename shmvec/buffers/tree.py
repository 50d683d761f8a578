"""A space as a flat list of leaves, and conversions between nested values and that list."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from shmvec.errors import MismatchError

Array = NDArray[Any]
#: Plain data: ("dict", ((key, shape), ...)), ("tuple", (shape, ...)), ("array", dtype, dims) or ("object",).
Shape = tuple[Any, ...]

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Leaf(NamedTuple):
    """One part of a space. A leaf with no `dtype` has no fixed size, and leaves shared memory."""

    path: tuple[Any, ...]
    name: str  #: As errors print it: observation["pos"].
    dtype: np.dtype[Any] | None
    shape: tuple[int, ...]

    def pick(self, value: Any) -> Any:
        """This leaf's part of a nested value."""
        try:
            for key in self.path:
                value = value[key]
        except (LookupError, TypeError):
            found = f"keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
            raise MismatchError(f"{self.name} is missing: found {found} where {key!r} should be") from None
        return value

    def conform(self, value: Any) -> Array:
        """One env's value as an array of this leaf's shape and dtype. Never a broadcast."""
        if value is None:
            raise MismatchError(f"{self.name} is None, but its space says shape {self.shape}")
        try:
            array = np.asarray(value)
        except ValueError:
            raise MismatchError(f"{self.name} is ragged, but its space says shape {self.shape}") from None
        if array.shape != self.shape:
            raise MismatchError(f"{self.name} has shape {array.shape}, but its space says {self.shape}")
        if isinstance(value, list | tuple) and array.dtype.kind == "f" and np.dtype(self.dtype).kind in "iu":
            array = np.array(value, object)  # Mixed integers may have lost digits as floats.
        return self.cast(array)

    def cast(self, array: Array) -> Array:
        """`array` in this leaf's dtype. Floats may round; any other change of value is an error."""
        dtype = self.dtype
        assert dtype is not None
        if array.dtype == dtype:
            return array
        if array.dtype.kind in "biuf" and dtype.kind == "f":
            return array.astype(dtype)
        if array.dtype.kind in "biufO":
            with np.errstate(invalid="ignore"), contextlib.suppress(OverflowError, TypeError, ValueError):
                if ((cast := array.astype(dtype)) == array).all():
                    return cast
        raise MismatchError(
            f"{self.name} holds {array.dtype} values that its space's {dtype} cannot represent"
        )


def shape_of(space: spaces.Space[Any]) -> Shape:
    if isinstance(space, spaces.Dict):
        return "dict", tuple((key, shape_of(part)) for key, part in space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return "tuple", tuple(shape_of(part) for part in space.spaces)
    if isinstance(space, _ARRAY_SPACES):
        return "array", np.dtype(space.dtype).name, tuple(int(size) for size in space.shape or ())
    return ("object",)


class Tree:
    """The leaves of a space in a fixed order. `shape` is all it takes to build it in another process."""

    def __init__(self, shape: Shape, name: str) -> None:
        self.shape = shape
        self.leaves = list(_leaves(shape, (), name))
        self.is_leaf = shape[0] in ("array", "object")
        flat = shape[0] == "dict" and all(part[0] in ("array", "object") for _, part in shape[1])
        self._flat_keys = [key for key, _ in shape[1]] if flat else None

    def matches(self, other: "Tree") -> bool:
        """Whether both have the same layout in memory, whatever the order of their keys."""
        return set(self.leaves) == set(other.leaves)

    def nest(self, parts: Sequence[Any]) -> Any:
        """The nested value that has `parts` as its leaves."""
        if self._flat_keys:  # The usual Dict space. Actions are nested once for each env and step.
            return dict(zip(self._flat_keys, parts))  # noqa: B905
        return parts[0] if self.is_leaf else _nest(self.shape, iter(parts))

    def unstack(self, columns: Sequence[Any]) -> Iterator[Any]:
        """Single nested values, from one column for each leaf. With no leaves the iterator is endless."""
        return map(self.nest, zip(*columns, strict=True) if columns else itertools.repeat(()))

    def stack(self, values: Sequence[Any]) -> Any:
        """Single values as a batch in the space's dtypes; leaves of no fixed size become tuples."""
        columns: list[Any] = []
        for leaf in self.leaves:
            parts = [leaf.pick(value) for value in values]
            if leaf.dtype is None:
                columns.append(tuple(parts))
            else:
                rows = [leaf.conform(part) for part in parts]
                columns.append(np.array(rows, leaf.dtype).reshape(len(rows), *leaf.shape))
        return self.nest(columns)


def _leaves(shape: Shape, path: tuple[Any, ...], name: str) -> Iterator[Leaf]:
    if shape[0] == "array":
        yield Leaf(path, name, np.dtype(shape[1]), tuple(shape[2]))
    elif shape[0] == "object":
        yield Leaf(path, name, None, ())
    else:
        for key, part in shape[1] if shape[0] == "dict" else enumerate(shape[1]):
            label = f'"{key}"' if isinstance(key, str) else key
            yield from _leaves(part, (*path, key), f"{name}[{label}]")


def _nest(shape: Shape, parts: Iterator[Any]) -> Any:
    if shape[0] == "dict":
        return {key: _nest(part, parts) for key, part in shape[1]}
    if shape[0] == "tuple":
        return tuple([_nest(part, parts) for part in shape[1]])
    return next(parts)
