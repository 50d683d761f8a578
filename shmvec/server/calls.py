"""The functions that a trainer may have the server's workers run.

No code crosses between the two environments. A call names a function, and the worker runs its own copy.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

#: The names are part of the protocol, while the functions may move. Add a name rather than change what
#: one does: the server lists its names, so a newer trainer can tell that one is missing.
_HOMES = {
    "configure": "shmvec.workers.session:Session.configure",
    "add_ring": "shmvec.workers.session:Session.add_ring",
    "drop_ring": "shmvec.workers.session:Session.drop_ring",
    "restore": "shmvec.workers.session:Session.restore",
    "set_relays": "shmvec.workers.session:Session.set_relays",
    "keep_options": "shmvec.workers.session:Session.keep_options",
    "apply": "shmvec.workers.session:Session.apply",
    "enable_rebuilds": "shmvec.workers.rebuilds:enable",
    "apply_and_keep": "shmvec.workers.rebuilds:apply_and_keep",
    "get": "shmvec.envs.access:get",
    "has": "shmvec.envs.access:has",
    "is_wrapped": "shmvec.envs.access:is_wrapped",
    "call": "shmvec.envs.access:call",
    "call_or_get": "shmvec.envs.access:call_or_get",
    "set_on_owner": "shmvec.envs.access:set_on_owner",
    "set_on_owner_or_outermost": "shmvec.envs.access:set_on_owner_or_outermost",
    "set_on_outermost": "shmvec.envs.access:set_on_outermost",
    "wrap": "shmvec.vector.wrapping:wrap_session",
    "as_flat": "shmvec.vector.plain:as_flat",
    "as_embodied": "shmvec.envs.embodied:as_embodied",
    "embodied_specs": "shmvec.envs.embodied:specs_of",
    "on_parallel_env": "shmvec.envs.multi_agent:on_parallel_env",
    "prefetch": "shmvec.vector.prefetch:_start",
    "trace": "shmvec.stepping.trace:_join",
}
_NAMES = {home: name for name, home in _HOMES.items()}


def name_of(function: Callable[..., Any]) -> str | None:
    return _NAMES.get(f"{function.__module__}:{function.__qualname__}")


@functools.cache
def function_of(name: str) -> Callable[..., Any]:
    return pkgutil.resolve_name(_HOMES[name])  # type: ignore[no-any-return]


@functools.cache
def arity_of(name: str) -> int:
    """How many arguments it takes. They are all passed by position."""
    return len(inspect.signature(function_of(name)).parameters)


def offered() -> dict[str, int]:
    return {name: arity_of(name) for name in _HOMES}
