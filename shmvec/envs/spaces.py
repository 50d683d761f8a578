"""Comparing spaces."""

from typing import Any

from gymnasium import spaces


def same_space(one: Any, other: Any) -> bool:
    """Equality, except that custom spaces which define none count as equal if their class is."""
    if one is other:
        return True
    if isinstance(one, spaces.Dict) and isinstance(other, spaces.Dict):
        return set(one.spaces) == set(other.spaces) and all(
            same_space(one[key], other[key]) for key in one.spaces
        )
    if isinstance(one, spaces.Tuple) and isinstance(other, spaces.Tuple):
        return len(one) == len(other) and all(map(same_space, one, other))
    if not any("__eq__" in vars(cls) for cls in type(one).__mro__[:-1]):
        return type(one).__qualname__ == type(other).__qualname__
    return bool(one == other)
