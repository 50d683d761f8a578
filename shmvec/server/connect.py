"""`connect`: any front, over the envs of a server."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, TypeVar, overload

from shmvec.errors import UsageError
from shmvec.server.env_kinds import check_fit, front_name
from shmvec.server.folder import NoServer
from shmvec.server.remote import RemoteSupervisor, ServerBusy
from shmvec.vector.vector_env import ShmVectorEnv
from shmvec.workers.options import Options, check_seconds

Front = TypeVar("Front")

_LIMITS = ("step_timeout", "max_restarts")
_OF_WORKERS = {field.name for field in dataclasses.fields(Options)} - {*_LIMITS, "restart"} | {
    "context",
    "max_concurrency",
}
_RETRY_SECONDS = 0.05


@overload
def connect(name: str, *, wait: float | None = 0, **kwargs: Any) -> ShmVectorEnv: ...
@overload
def connect(
    name: str, front: Callable[..., Front], *args: Any, wait: float | None = 0, **kwargs: Any
) -> Front: ...
def connect(name: str, front: Any = ShmVectorEnv, *args: Any, wait: float | None = 0, **kwargs: Any) -> Any:
    """Attach to the envs of `shmvec serve --name NAME`, as a Gymnasium vector env or as `front`.

    `args` and `kwargs` are those that `front` takes after its `env_fns`. Of the options, `restart`,
    `step_timeout` and `max_restarts` can be set here; the last two default to the server's. A server that is
    absent or has another trainer is waited for for `wait` seconds; one that is loading, until it has.

    Closing the result leaves the envs loaded, as they are, for the next trainer. So start with a reset.
    """
    base = front_name(front)
    options = (kwargs.get("options") or {}) if base == "Driver" else kwargs  # Its keywords are the policy's.
    if fixed := sorted(_OF_WORKERS & options.keys()):
        raise UsageError(
            f"{fixed[0]} cannot be chosen when attaching, since the server has started its workers "
            "already; see `shmvec serve --help`"
        )
    limits = {key: options[key] for key in _LIMITS if key in options}
    Options.parse(limits)
    supervisor = _attach(name, limits, time.monotonic() + check_seconds("wait", wait, zero=True))
    try:
        check_fit(base, supervisor.kind, name)
        return front(supervisor, *args, **kwargs)
    except BaseException:
        supervisor.close()
        raise


def _attach(name: str, limits: dict[str, Any], deadline: float) -> RemoteSupervisor:
    while True:
        try:
            return RemoteSupervisor(name, limits)
        except (NoServer, ServerBusy):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)
