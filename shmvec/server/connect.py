"""`connect`: attaches a vector env class to the envs of a server."""

import dataclasses
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypedDict, TypeVar, Unpack, overload

from gymnasium import Space

from shmvec.errors import UsageError
from shmvec.server.env_kinds import base_class_name, specs_for
from shmvec.server.folder import NoServer
from shmvec.server.leases import ServerBusy
from shmvec.server.remote import RemoteSupervisor
from shmvec.vector.vector_env import ShmVectorEnv
from shmvec.workers.options import Autoreset, Options, Restart, check_integer, check_seconds

if TYPE_CHECKING:
    from shmvec.vector.driver import Driver

P = ParamSpec("P")
T = TypeVar("T")
DriverT = TypeVar("DriverT", bound="Driver")

_LIMITS = ("step_timeout", "max_restarts")
_SET_BY_SERVER = {field.name for field in dataclasses.fields(Options)} - {*_LIMITS, "restart"}
_GYMNASIUM_START_OPTIONS = {"context", "max_concurrency"}
_RETRY_SECONDS = 0.05


class ShmVectorEnvOptions(TypedDict, total=False):
    """The keywords of `ShmVectorEnv`, and those of `PoolOptions`, that can be given when attaching."""

    shared_memory: bool
    copy: bool
    daemon: bool
    worker: None
    observation_mode: str | tuple[Space[Any], Space[Any]]
    autoreset_mode: Autoreset
    step_timeout: float | None
    max_restarts: int
    restart: Restart


class OtherClassOptions(ShmVectorEnvOptions, total=False):
    """With those of the other classes. No signature can put those of `connect` among one class's own."""

    batch_size: int | None
    horizon: int
    seed: Any
    groups: int
    context: bool
    normalizer: Any
    info_keys: Iterable[Any]
    frame_stack: int | None
    device: Any


@overload
def connect(
    name: str,
    *,
    wait: float | None = 0,
    num_envs: int | None = None,
    fresh: bool = False,
    **kwargs: Unpack[ShmVectorEnvOptions],
) -> ShmVectorEnv: ...
@overload
def connect(name: str, front: type[DriverT], *args: Any, wait: float | None, **kwargs: Any) -> DriverT: ...
@overload
def connect(
    name: str,
    front: Callable[..., T],
    *args: Any,
    wait: float | None,
    num_envs: int | None = None,
    fresh: bool = False,
    **kwargs: Unpack[OtherClassOptions],
) -> T: ...
@overload
def connect(
    name: str,
    front: Callable[..., T],
    *args: Any,
    num_envs: int | None,
    fresh: bool = False,
    **kwargs: Unpack[OtherClassOptions],
) -> T: ...
@overload
def connect(
    name: str, front: Callable[..., T], *args: Any, fresh: bool, **kwargs: Unpack[OtherClassOptions]
) -> T: ...
@overload
def connect(name: str, front: Callable[Concatenate[Any, P], T], *args: P.args, **kwargs: P.kwargs) -> T: ...
def connect(
    name: str,
    front: Any = ShmVectorEnv,
    *args: Any,
    wait: Any = 0,
    num_envs: Any = None,
    fresh: Any = False,
    **kwargs: Any,
) -> Any:
    """Attach to the envs of `shmvec serve --name NAME`: to all of them, or to a part.

    Closing the result leaves the envs loaded, as they are, for the next trainer. So start with a reset.

    Args:
        name: The server's name.
        front: The class to return, or a subclass: `ShmVectorEnv`, `Pool`, `ShmVecEnv`, `PlainVecEnv`,
            `RolloutCollector`, `Driver`, or `MultiAgentVecEnv`. PettingZoo envs need that or the collector.
        *args, **kwargs: What that class takes after its `env_fns`. Of the options, only `restart`,
            `step_timeout` and `max_restarts` can be set; the last two default to the server's. `Driver` takes
            them in `options`.
        wait: Seconds to wait for a server that is absent, or whose envs other trainers hold; None for no
            limit. A server that is loading its envs is always waited for.
        num_envs: Lease whole workers that hold this many envs, and leave the others to other trainers. They
            are the first free ones that are adjacent, or else any free ones. Here they are envs 0 to
            `num_envs - 1`, in seeds, ids and errors. None takes the whole server.
        fresh: Get newly built envs in new worker processes, so that nothing carries over from an earlier
            trainer. Workers that no trainer has used are kept. It uses up no restart.

    Raises:
        UsageError: The class cannot step these envs, an option is one that the server has fixed, or no
            set of whole workers holds `num_envs`. That error gives the counts that are possible.
        ShmvecError: The server is still absent or busy after `wait`.
    """
    base = base_class_name(front)
    options = (kwargs.get("options") or {}) if base == "Driver" else kwargs  # Its keywords are the policy's.
    refused = _SET_BY_SERVER | _GYMNASIUM_START_OPTIONS if base == "ShmVectorEnv" else _SET_BY_SERVER
    if fixed := sorted(refused & options.keys()):
        raise UsageError(
            f"{fixed[0]} cannot be chosen when attaching, since the server has started its workers "
            "already; see `shmvec serve --help`"
        )
    limits = {key: options[key] for key in _LIMITS if key in options}
    Options.parse(limits)
    if num_envs is not None:
        num_envs = check_integer("num_envs", num_envs, 1)
    if fresh not in (True, False):
        raise TypeError(f"fresh must be True or False, not {fresh!r}")
    deadline = time.monotonic() + check_seconds("wait", wait, zero=True)
    supervisor = _attach(lambda: RemoteSupervisor(name, limits, num_envs, bool(fresh)), deadline)
    try:
        supervisor.specs = specs_for(base, supervisor.specs, name)
        return front(supervisor, *args, **kwargs)
    except BaseException:
        supervisor.close()
        raise


def _attach(attempt: Callable[[], RemoteSupervisor], deadline: float) -> RemoteSupervisor:
    while True:
        try:
            return attempt()
        except (NoServer, ServerBusy):
            if time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)
