"""Comparing the spaces of envs."""

from collections.abc import Sequence
from typing import Any

from gymnasium import spaces

from shmvec.buffers.tree import Tree, shape_of
from shmvec.errors import ShmvecError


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


def common_tree(specs: Sequence[Any], name: str, equal: bool) -> Tree:
    """The layout of the envs' "observation" or "action" spaces, which must lie alike, or be `equal`."""
    first = getattr(specs[0], f"{name}_space")
    tree = Tree(shape_of(first), name)
    checked = {id(first)}
    for env, spec in enumerate(specs):
        if id(space := getattr(spec, f"{name}_space")) in checked:
            continue
        checked.add(id(space))
        if not tree.matches(Tree(shape_of(space), name)):
            fix = "their shapes and dtypes must agree"
        elif equal and not same_space(first, space):
            fix = "they must be equal"
            if name == "observation":
                fix += ', unless you use ShmVectorEnv with observation_mode="different"'
        else:
            continue
        raise ShmvecError(f"env {env} has the {name} space {space}, but env 0 has {first}; {fix}")
    return tree
