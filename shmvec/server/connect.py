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

    Closing the result leaves the envs loaded, as they are, for the next trainer. So start with a reset. Each
    attach has shared memory of its own, so arrays from an earlier one stay valid. Its `stats()` count from
    the attach.

    The server's envs decide which classes can attach:

    - Single-agent envs: `ShmVectorEnv`, `Pool`, `ShmVecEnv`, `RolloutCollector`, `PlainVecEnv` and `Driver`.
    - Compiled or batched envs: the same, except `PlainVecEnv` and `Driver`.
    - embodied envs: `Driver`, whose spaces are rebuilt from their dtype, shape and bounds.
    - PettingZoo parallel envs: `MultiAgentVecEnv` and `RolloutCollector`.

    `EpisodeSampler`, `ParameterEvaluator` and `WorkerSet` cannot, since they run the trainer's code in the
    workers, and neither can `TianshouVecEnv`.

    No code crosses between the two sides. Spaces, infos, options, errors, and the arguments and results of
    calls cross like this:

    - Exactly: None, numbers, strings, bytes, lists, tuples, sets, dicts, `OrderedDict`, `deque`, ranges,
      slices, paths, `SimpleNamespace`, numpy's arrays, scalars and dtypes, and the state of a `Generator`.
    - Gymnasium's spaces are built by the receiver's Gymnasium, and a subclass arrives as its standard base. A
      kind that the receiver lacks is an error that says to upgrade. A custom space arrives as a stand-in that
      cannot sample or test membership; its values cross as any others do.
    - Enum members, named tuples and dataclasses arrive as their class if the receiver has imported it, with
      the same fields. Otherwise the trainer gets the member's value, a named tuple or a `SimpleNamespace`,
      and sending one to an env is a `TypeError`.
    - An env's exception arrives as its class if that is imported, or else as `ShmvecError`, with the env's
      index and traceback.
    - Other mappings reach the trainer as a dict, subclasses of built-in types as that type, and objects with
      `__array__` as an array, unless they are masked. Any other object or function reaches it as a stand-in
      with the attributes `type_name` and `text`, its repr. Sending any of these to an env is a `TypeError`.
    - An object that a value refers to twice arrives as two copies. A value that contains itself is an error.

    Args:
        name: The server's `--name`.
        front: The class to return: one of those above, or a subclass.
        *args: What that class takes after its `env_fns`.
        wait: Seconds to wait for a server that is absent, or whose envs other trainers hold; None for no
            limit. A server that is loading its envs is always waited for.
        num_envs: Lease whole workers that hold this many envs, and leave the others to other trainers. None
            takes the whole server. They are the first free workers that are adjacent, or else any free ones;
            those that are being rebuilt, or are stuck in a departed trainer's step, come last. Spaces need to
            agree only within a lease. Its envs are 0 to `num_envs - 1` in seeds, ids and errors, while
            `env_index()` in a factory stays the env's place in the server.
        fresh: Get newly built envs in new worker processes, so that nothing carries over from an earlier
            trainer. Workers that no trainer has used are kept. It uses up no restart.
        **kwargs: That class's keywords, such as `batch_size`, `horizon` or `autoreset_mode`. The default
            autoreset mode and the layout of infos are those of the trainer's Gymnasium. Of the options, only
            `restart`, `step_timeout` and `max_restarts` can be set; the last two default to the server's.
            `Driver` takes them as `options={"max_restarts": 1}`. Beside `wait`, `num_envs` or `fresh`, mypy
            accepts the keywords of any of shmvec's classes, and not a subclass's own.

    Raises:
        UsageError: The class cannot step these envs, an option is one that the server has fixed, or no
            set of whole workers holds `num_envs`. That error gives the counts that are possible.
        ShmvecError: The server is still absent or busy after `wait`, or its protocol differs. For a busy one,
            it names the other trainers' programs and pids, and the counts that are free.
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
