"""Vector envs by id."""

import copy
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
from gymnasium.envs import registration

from shmvec.envs.block import BlockFactory
from shmvec.vector.vector_env import ShmVectorEnv
from shmvec.workers.options import check_integer

Wrappers = Sequence[Callable[[Any], Any]]


def make_vec(
    env_id: str | registration.EnvSpec,
    num_envs: int = 1,
    *,
    wrappers: Wrappers | None = None,
    vector_kwargs: dict[str, Any] | None = None,
    **env_kwargs: Any,
) -> ShmVectorEnv:
    """Build a `ShmVectorEnv` from a registered id, as `gymnasium.make_vec` does.

    Args:
        env_id: An id or an `EnvSpec`. An id that starts with "shmvec/", or one that was registered with a
            `CompiledEnv`, gives compiled envs. An unknown id fails before any worker starts.
        num_envs: How many envs; at least 1.
        wrappers: Functions that wrap each single env, innermost first. With any, compiled envs are stepped
            one by one from Python, and a warning says so.
        vector_kwargs: Keywords for `ShmVectorEnv`, so `num_workers` and the other options belong here.
        **env_kwargs: Keywords for `gymnasium.make`. `vectorization_mode` is ignored.
    """
    if not isinstance(env_id, str | registration.EnvSpec):
        raise gymnasium.error.Error(f"env_id must be a string or an EnvSpec, not {env_id!r}")
    # Looked up here, so that an unknown id fails before any worker starts.
    spec = copy.deepcopy(_find_spec(env_id) if isinstance(env_id, str) else env_id)
    # The spec of a vector env holds these among its keywords.
    num_envs = check_integer("num_envs", spec.kwargs.pop("num_envs", num_envs), 1)
    wrappers = spec.kwargs.pop("wrappers", wrappers)
    vector_kwargs = spec.kwargs.pop("vector_kwargs", vector_kwargs)
    spec.kwargs.pop("vectorization_mode", None)
    env_kwargs.pop("vectorization_mode", None)

    factory = _factory(spec, env_kwargs, wrappers or ())
    envs = ShmVectorEnv([factory] * num_envs, **(vector_kwargs or {}))
    given = {"num_envs": num_envs, "wrappers": wrappers, "vector_kwargs": vector_kwargs}
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs |= env_kwargs | {name: value for name, value in given.items() if value}
    return envs


def _find_spec(env_id: str) -> registration.EnvSpec:
    if not env_id.startswith("shmvec/") or env_id in gymnasium.registry:
        return registration._find_spec(env_id)
    from shmvec.compiled.env import CompiledEnv  # Only now, since it loads numba.

    env = CompiledEnv.builtin(env_id)
    threshold = gymnasium.spec(env_id.removeprefix("shmvec/")).reward_threshold
    return registration.EnvSpec(env_id, env, threshold, max_episode_steps=env.max_episode_steps)


def _factory(spec: registration.EnvSpec, kwargs: dict[str, Any], wrappers: Wrappers) -> Callable[[], Any]:
    if not isinstance(spec.entry_point, BlockFactory):
        return functools.partial(_make, spec, kwargs, wrappers)
    settings = spec.kwargs | kwargs
    settings.pop("disable_env_checker", None)
    # As in `gymnasium.make`, None is the registered limit and -1 is no limit.
    limit = settings.pop("max_episode_steps", None)
    if (limit := spec.max_episode_steps if limit is None else limit) is not None:
        settings["max_episode_steps"] = None if limit == -1 else limit
    compiled: Callable[[], Any] = spec.entry_point.configured(**settings)
    if not wrappers:
        return compiled
    warnings.warn(
        "`wrappers` go around single envs, so each compiled env is stepped by itself, from Python, "
        "which is far slower. Wrap the vector env instead, with gymnasium.wrappers.vector.",
        stacklevel=3,
    )
    return lambda: _wrap(compiled(), wrappers)


def _make(spec: registration.EnvSpec, kwargs: dict[str, Any], wrappers: Wrappers) -> Any:
    return _wrap(gymnasium.make(spec, **kwargs), wrappers)


def _wrap(env: Any, wrappers: Wrappers) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env
