"""Spaces as their constructors' arguments, from which any version of Gymnasium can build its own."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import Space, spaces

from shmvec.errors import ShmvecError


class ForeignSpace(Space[Any]):
    """Stands in for a custom space, whose class stays in the server. Its values can still be sent."""

    def __init__(self, type_name: str, text: str, shape: tuple[int, ...] | None, dtype: Any) -> None:
        super().__init__(shape, dtype)
        self.type_name, self.text = type_name, text

    def sample(self, mask: Any = None, probability: Any = None) -> Any:
        raise self._absent("sample")

    def contains(self, x: Any) -> bool:
        raise self._absent("test")

    def _absent(self, verb: str) -> ShmvecError:
        return ShmvecError(
            f"cannot {verb} values of {self.type_name}: the code of a custom space stays in the server"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForeignSpace) and repr(self) == repr(other)

    def __repr__(self) -> str:
        return f"ForeignSpace({self.type_name}: {self.text})"


def describe_space(space: Space[Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Its standard class, the arguments for that, and the attributes that no argument can set."""
    state = {"_np_random": getattr(space, "_np_random", None)}
    if isinstance(space, spaces.Box):  # Integer bounds cannot tell whether they were infinite.
        state |= {"bounded_below": space.bounded_below, "bounded_above": space.bounded_above}
    return *_constructor_of(space), state


def _constructor_of(space: Any) -> tuple[str, dict[str, Any]]:
    match space:
        case spaces.Box():
            bounds = {"low": np.asarray(space.low), "high": np.asarray(space.high)}
            return "Box", bounds | {"shape": space.shape, "dtype": space.dtype}
        case spaces.Discrete():
            unusual = {} if space.dtype == np.int64 else {"dtype": space.dtype}  # Not in older versions.
            return "Discrete", {"n": int(space.n), "start": int(space.start)} | unusual
        case spaces.MultiDiscrete():
            return "MultiDiscrete", {"nvec": space.nvec, "dtype": space.dtype, "start": space.start}
        case spaces.MultiBinary():
            return "MultiBinary", {"n": space.n}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return "Text", lengths | {"charset": "".join(space.character_list)}
        case spaces.Dict():
            return "Dict", {"spaces": list(space.spaces.items())}  # A dict's keys would be sorted.
        case spaces.Tuple():
            return "Tuple", {"spaces": space.spaces}
        case spaces.Sequence():
            return "Sequence", {"space": space.feature_space, "stack": space.stack}
        case spaces.Graph():
            return "Graph", {"node_space": space.node_space, "edge_space": space.edge_space}
    if hasattr(spaces, "OneOf") and isinstance(space, spaces.OneOf):
        return "OneOf", {"spaces": space.spaces}
    form = {name: getattr(space, name, None) for name in ("shape", "dtype")}
    return "Foreign", {"type_name": type(space).__qualname__, "text": repr(space)} | form


def build_space(kind: str, arguments: dict[str, Any], state: dict[str, Any]) -> Space[Any]:
    try:
        space: Space[Any] = (ForeignSpace if kind == "Foreign" else getattr(spaces, kind))(**arguments)
    except (AttributeError, TypeError, AssertionError) as error:
        raise ShmvecError(
            f"the other side has a {kind} space that Gymnasium {gymnasium.__version__} cannot build "
            f"({error}); upgrade Gymnasium on this side"
        ) from None
    vars(space).update(state)
    return space
