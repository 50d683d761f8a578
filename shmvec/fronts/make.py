"""Vector envs by id."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration

from shmvec.engine.options import check_integer
from shmvec.fronts.vector import ShmVectorEnv

Wrappers = Sequence[Callable[[Any], Any]]


def make_vec(
    env_id: str | registration.EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Wrappers | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    **env_kwargs: Any,
) -> ShmVectorEnv:
    """As `gymnasium.make_vec`. `vector_kwargs` go to `ShmVectorEnv`, so shmvec's options belong there."""
    if not isinstance(env_id, str | registration.EnvSpec):
        raise gymnasium.error.Error(f"env_id must be a string or an EnvSpec, not {env_id!r}")
    # Looked up here, so that an unknown id fails before any worker starts.
    spec = copy.deepcopy(registration._find_spec(env_id) if isinstance(env_id, str) else env_id)
    # The spec of a vector env holds these among its keywords.
    num_envs = check_integer("num_envs", spec.kwargs.pop("num_envs", num_envs), 1)
    wrappers = spec.kwargs.pop("wrappers", wrappers)
    vector_kwargs = spec.kwargs.pop("vector_kwargs", vector_kwargs)
    spec.kwargs.pop("vectorization_mode", None)
    env_kwargs.pop("vectorization_mode", None)

    factory = functools.partial(_make, spec, env_kwargs, wrappers or ())
    envs = ShmVectorEnv([factory] * num_envs, **(vector_kwargs or {}))
    given = {"num_envs": num_envs, "wrappers": wrappers, "vector_kwargs": vector_kwargs}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs |= env_kwargs | {name: value for name, value in given.items() if value}
    return envs


def _make(spec: registration.EnvSpec, kwargs: dict[str, Any], wrappers: Wrappers) -> Any:
    env = gymnasium.make(spec, **kwargs)
    for wrapper in wrappers:
        env = wrapper(env)
    return env
