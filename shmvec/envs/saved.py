"""How a block hands out the state of one env. Users store these, so they name no class of ours."""

import pickle
from typing import Any

from shmvec.errors import UsageError

#: The kinds of block, as errors name their envs.
PYTHON, COMPILED, BATCHED = "a Python env", "a compiled env", "a batched env"


def pack(kind: str, **parts: Any) -> bytes:
    try:
        return pickle.dumps((kind, parts), 5)
    except Exception as error:
        raise UsageError(
            f"the env's observation, info or reset options cannot be pickled: {error}"
        ) from error


def unpack(kind: str, state: bytes) -> dict[str, Any]:
    found, parts = pickle.loads(state)
    if found != kind:
        raise UsageError(f"the state is that of {found}, but this is {kind}")
    return parts  # type: ignore[no-any-return]
