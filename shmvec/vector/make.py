"""Vector envs by id."""

import copy
import enum
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import gymnasium
from gymnasium.envs import registration

from shmvec.envs.batched.factory import batched
from shmvec.envs.block import BlockFactory
from shmvec.vector.vector_env import ShmVectorEnv, ShmVectorEnvOptions
from shmvec.vector.versions import LEGACY
from shmvec.workers.options import check_integer

Wrappers = Sequence[Callable[[Any], Any]]
VectorizationMode = Literal["sync", "async", "vector_entry_point"]


def make_vec(
    env_id: str | registration.EnvSpec,
    num_envs: int = 1,
    vectorization_mode: VectorizationMode | enum.Enum | None = None,
    *,
    wrappers: Wrappers | None = None,
    vector_kwargs: ShmVectorEnvOptions | None = None,
    **env_kwargs: Any,
) -> ShmVectorEnv:
    """Build a `ShmVectorEnv` from a registered id, as `gymnasium.make_vec` does.

    Args:
        env_id: An id or an `EnvSpec`. An id that starts with "shmvec/", or one that was registered with a
            `CompiledEnv`, gives compiled envs. An unknown id fails before any worker starts.
        num_envs: How many envs; at least 1.
        vectorization_mode: "sync" and "async" both give single envs in workers. "vector_entry_point" hosts
            the id's own vector env, as `batched` does, and takes no `wrappers`. Gymnasium's `VectorizeMode`
            works too. None gives single envs if the id has them, with a warning where Gymnasium would choose
            the vector env.
        wrappers: Functions that wrap each single env, innermost first. With any, compiled envs are stepped
            one by one from Python, and a warning says so.
        vector_kwargs: Keywords for `ShmVectorEnv`, so `num_workers` and the other options belong here.
        **env_kwargs: Keywords for `gymnasium.make`, or for the id's own vector env.
    """
    if not isinstance(env_id, str | registration.EnvSpec):
        raise gymnasium.error.Error(f"env_id must be a string or an EnvSpec, not {env_id!r}")
    # Looked up here, so that an unknown id fails before any worker starts.
    spec = copy.deepcopy(_find_spec(env_id) if isinstance(env_id, str) else env_id)
    # The spec of a vector env holds these among its keywords.
    num_envs = check_integer("num_envs", spec.kwargs.pop("num_envs", num_envs), 1)
    wrappers = spec.kwargs.pop("wrappers", wrappers)
    vector_kwargs = spec.kwargs.pop("vector_kwargs", vector_kwargs)
    for name in spec.kwargs.keys() & {"max_episode_steps", "disable_env_checker"}:  # These are `make`'s own.
        env_kwargs.setdefault(name, spec.kwargs.pop(name))
    mode = _checked_mode(spec.kwargs.pop("vectorization_mode", vectorization_mode))

    options: dict[str, Any] = {}
    if _is_native(spec, mode, wrappers):
        env_fns = batched(functools.partial(_make_native, spec, env_kwargs), num_envs)
        if "autoreset_mode" in (settings := spec.kwargs | env_kwargs):
            options["autoreset_mode"] = settings["autoreset_mode"]
    else:
        env_fns = [_factory(spec, env_kwargs, wrappers or ())] * num_envs
    envs = ShmVectorEnv(env_fns, **options | dict(vector_kwargs or {}))
    given = {
        "num_envs": num_envs,
        "vectorization_mode": mode,
        "wrappers": wrappers,
        "vector_kwargs": vector_kwargs,
    }
    envs.spec = copy.deepcopy(spec)
    envs.spec.kwargs |= env_kwargs | {name: value for name, value in given.items() if value}
    return envs


def _checked_mode(given: Any) -> str | None:
    mode: str | None = given.value if isinstance(given, enum.Enum) else given
    if mode not in (None, *get_args(VectorizationMode)):
        raise ValueError(
            f"vectorization_mode must be None or one of {get_args(VectorizationMode)}, not {given!r}"
        )
    return mode


def _is_native(spec: registration.EnvSpec, mode: str | None, wrappers: Wrappers | None) -> bool:
    """Whether to build the id's own vector env. Raises as Gymnasium does if the mode cannot be had."""
    if isinstance(spec.entry_point, BlockFactory):
        return False  # A compiled env is one and the same in every mode.
    if mode is None and spec.entry_point is not None:
        if spec.vector_entry_point is not None and not (wrappers or LEGACY):
            warnings.warn(
                f"shmvec.make_vec builds single envs of {spec.id}, whereas gymnasium.make_vec would build "
                'its own vector env, whose results differ. Pass vectorization_mode="async" for the former, '
                'or "vector_entry_point" for the latter.',
                stacklevel=3,
            )
        return False
    if mode in ("sync", "async"):
        if spec.entry_point is None:
            raise gymnasium.error.Error(f'{spec.id} has no single envs; use "vector_entry_point"')
        return False
    if spec.vector_entry_point is None:
        raise gymnasium.error.Error(f'{spec.id} has no vector entry point; use "async"')
    if LEGACY:
        raise gymnasium.error.Error('a vector entry point needs Gymnasium 1.0 or later; use "async"')
    if wrappers or spec.additional_wrappers:
        raise gymnasium.error.Error(
            f"wrappers go around single envs, and the vector entry point of {spec.id} has none; wrap the "
            'result with gymnasium.wrappers.vector, or use "async"'
        )
    return True


def _make_native(spec: registration.EnvSpec, kwargs: dict[str, Any], num_envs: int) -> Any:
    return gymnasium.make_vec(spec, num_envs, "vector_entry_point", **kwargs)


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
