"""Spaces as Minari stores them, but with what it drops: a Dict's key order, and a Discrete's dtype."""

import json
from typing import Any

from gymnasium import spaces

from shmvec.datasets.files import deserialize_space, serialize_space
from shmvec.envs.foreign import discrete


def dumps(space: spaces.Space[Any]) -> str:
    """Minari's JSON for the space. Its "dtype" of a Discrete, which Minari never reads, is the true one."""
    described = serialize_space(space, to_string=False)
    _note_dtypes(described, space)
    return json.dumps(described)


def loads(text: str) -> spaces.Space[Any]:
    return _build(json.loads(text))


def _note_dtypes(described: dict[str, Any], space: spaces.Space[Any]) -> None:
    if isinstance(space, spaces.Discrete):
        described["dtype"] = str(space.dtype)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key in space.spaces if isinstance(space, spaces.Dict) else range(len(space)):
            _note_dtypes(described["subspaces"][key], space.spaces[key])  # type: ignore[index]


def _build(described: dict[str, Any]) -> spaces.Space[Any]:
    match described:
        case {"type": "Dict", "subspaces": parts}:  # From pairs, since Gymnasium sorts the keys of a dict.
            return spaces.Dict([(key, _build(part)) for key, part in parts.items()])
        case {"type": "Tuple", "subspaces": parts}:
            return spaces.Tuple(map(_build, parts))
        case {"type": "Discrete", "n": n, "start": start, "dtype": dtype}:
            return discrete(n, start, dtype)
    space: spaces.Space[Any] = deserialize_space(described)
    return space


def widened(space: spaces.Space[Any]) -> spaces.Space[Any]:
    """With every Discrete in int64, as Minari and release 0.1.0 stored it whatever its dtype."""
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, widened(part)) for key, part in space.spaces.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(widened, space.spaces))
    return discrete(int(space.n), int(space.start), None) if isinstance(space, spaces.Discrete) else space
