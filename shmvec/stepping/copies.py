"""The factories for a deep copy of a vector env."""

import functools
from typing import Any

from shmvec.stepping.calls import EnvCalls
from shmvec.workers.factories import Factory, common_block_factory
from shmvec.workers.supervisor import Supervisor


def factories_for_copy(supervisor: Supervisor, calls: EnvCalls) -> list[Factory]:
    """In the caller's process, `lambda: env` would give the copy the very env that the original steps."""
    factories = supervisor.factories
    if None not in supervisor.pids() or common_block_factory(factories):
        return factories
    count = len(supervisor.splits[0])
    taken = calls.apply(_identity, [()] * len(factories))[:count]
    return [functools.partial(_build_another, each, taken) for each in factories[:count]] + factories[count:]


def _identity(env: Any) -> int:
    return id(getattr(env, "unwrapped", env))


def _build_another(factory: Factory, taken: list[int]) -> Any:
    if _identity(env := factory()) in taken:
        raise TypeError(
            "cannot copy this vector env, since its factory returns the env that it steps already; let the "
            "factory build a new env each time, or use worker processes"
        )
    return env
