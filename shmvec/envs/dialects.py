"""Makes an env of any dialect look like a Gymnasium env."""

from typing import Any

import gymnasium

from shmvec.errors import MisfitError


def adapt(env: Any) -> Any:
    """`env` itself if it is a Gymnasium env, so that the common case pays for no layer."""
    if isinstance(env, gymnasium.Env):
        return env
    raise MisfitError(f"the factory returned a {type(env).__name__}, which is not a Gymnasium env")
