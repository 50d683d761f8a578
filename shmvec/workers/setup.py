"""How a worker comes to be like the trainer's script, and gets its factories."""

import contextlib
import functools
import gc
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium

from shmvec.context.libraries import import_libraries
from shmvec.context.own_modules import OwnModuleFinder, Source
from shmvec.context.trainer import Context
from shmvec.envs.block import BlockFactory, EnvsFailed
from shmvec.ipc import linux
from shmvec.pickling import live_envs, script
from shmvec.pickling.arrays import StoredArrays
from shmvec.pickling.packing import Unpacker
from shmvec.pickling.sharing import Enclosed, enclosed_in, use_tracker
from shmvec.workers.factories import Factory, unpack_registry
from shmvec.workers.line import WorkerLine
from shmvec.workers.protocol import Line
from shmvec.workers.resident import Resident


class Setup(NamedTuple):
    """What is the same for all workers of a pool. Each `bytes` is from one `Packer`."""

    start_method: str | None
    context: Context
    libraries: list[str]
    own_files: dict[str, str]
    registry: list[bytes]
    config: dict[str, bytes]  #: See `config_settings`.
    worker_init: bytes | None
    arrays: StoredArrays
    tracker: Enclosed | None
    threads: int


class Inherited(NamedTuple):
    """What a forked worker has without being sent it."""

    factories: Sequence[Factory]  #: Of all envs.
    worker_init: Callable[[int], object] | None
    objects: list[Any]  #: See `Packer.inherited`.


class Launch(NamedTuple):
    setup: bytes  #: A pickled `Setup`.
    worker: int
    generation: int  #: How many workers had this index before it.
    envs: range
    known_as: range  #: The ids of those envs for the client that waits for them.
    factories: list[bytes | None]  #: None for one that is used as it was inherited.
    sources: dict[str, Source]
    core: int | None  #: Where it is pinned.
    home: int | None  #: Where it prefers to be: see `Waiter`.
    codec: str  #: "module:class" of the worker's codec in sessions.
    accelerate: bool

    @property
    def name(self) -> str:
        return f"worker {self.worker}"


def set_up(
    line: WorkerLine, launch: Launch, sealed: bytes, inherited: Inherited | None
) -> list[Factory] | Resident:
    """Take on the trainer's context, and run `worker_init`.

    Returns the factories of this worker's envs, or a `Resident` if it has none.
    """
    setup: Setup = pickle.loads(launch.setup)
    context = setup.context
    context.enter_directory()
    sys.argv = context.argv
    if launch.core is not None:
        linux.pin_to(launch.core)
    finder = OwnModuleFinder(
        launch.sources, setup.own_files, lambda *source: line.tell(Line.SOURCE, pickle.dumps(source))
    )
    sys.meta_path.insert(0, finder)
    if setup.start_method in ("spawn", "forkserver"):
        finder.note_loaded()
    import_libraries(setup.libraries)
    if setup.start_method is None:
        gc.freeze()  # As in a template. Collecting torch's objects at exit would take half a second.
    else:
        _limit_threads(setup.threads)
    main = script.take_over_main(setup.start_method)
    if setup.start_method is None:
        context.stand_in_for_script(line.fetch)
    context.apply(launch.worker, line.log)
    context.seeds.apply(launch.worker, launch.generation)
    with enclosed_in(sealed):
        use_tracker(setup.tracker)

    unpacker = Unpacker(sealed, setup.arrays, inherited.objects if inherited else [])
    for name, packed in setup.config.items():
        try:
            unpacker.unpack(packed, into_main=True)()
        except Exception as error:
            warnings.warn(f"{name} could not be set in a worker: {error!r}", stacklevel=1)
    before = dict(main)
    init = (
        inherited.worker_init
        if inherited
        else setup.worker_init and unpacker.unpack(setup.worker_init, into_main=True)
    )
    if init:
        init(launch.worker)
    # The globals that `worker_init` has to do with are the worker's, where others are each env's.
    shared = {name for name, value in main.items() if name not in before or before[name] is not value}
    shared.update(getattr(getattr(init, "__code__", None), "co_names", ()))
    registry = unpack_registry(setup.registry, functools.partial(unpacker.unpack, into_main=True))
    for entry_point in (spec.entry_point for spec in registry.values()):
        if getattr(entry_point, "__globals__", None) is main:  # An env's `spec` pickles it by its name.
            main.setdefault(entry_point.__qualname__, entry_point)

    def after_imports() -> None:
        gymnasium.registry.update(registry)
        context.logs.set_levels()

    try:
        if launch.envs:
            return _Factories(launch, inherited, unpacker, shared, registry).all()
        resident = Resident()
        resident.after_imports, resident.report_settings = after_imports, lambda: report_settings(line)
        return resident
    finally:
        after_imports()


def report_settings(line: WorkerLine) -> None:
    """Let the trainer compare the values in the user's modules with its own."""
    finder = next(each for each in sys.meta_path if isinstance(each, OwnModuleFinder))
    line.tell(Line.SETTINGS, pickle.dumps(finder.settings()))


def _limit_threads(threads: int) -> None:
    """For libraries that were loaded before the environment could tell them."""
    import threadpoolctl

    threadpoolctl.threadpool_limits(threads)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(threads)
    parallel = sys.modules.get("numba.np.ufunc.parallel")
    if parallel and parallel._is_initialized:  # numba compiles nothing if the variable changes after that.
        started = sys.modules["numba"].config.NUMBA_NUM_THREADS
        os.environ["NUMBA_NUM_THREADS"] = str(started)
        parallel.set_num_threads(min(threads, started))


class _Factories:
    """Each call of a factory gets a new copy of it, so an env that is rebuilt starts as the first did."""

    def __init__(
        self,
        launch: Launch,
        inherited: Inherited | None,
        unpacker: Unpacker,
        shared: set[str],
        registry: dict[str, Any],
    ) -> None:
        self._packed, self._unpacker = launch.factories, unpacker
        self._shared, self._registry = shared, registry
        self._originals = inherited.factories[launch.envs.start : launch.envs.stop] if inherited else []
        self._returned: dict[int, Any] = {}
        self._first: list[Factory] = []

    def all(self) -> list[Factory]:
        # The first shares its globals with the script's classes and `worker_init`.
        with _blaming(0):
            first = self._originals[0] if self._originals else self._load(0, into_main=True)
        rows = range(len(self._packed))
        if not isinstance(first, BlockFactory):
            self._first.append(first)
            return [functools.partial(self._build, row) for row in rows]
        factories: list[Any] = list(self._originals) or [first]
        for row in rows[len(factories) :]:
            with _blaming(row):
                factories.append(first if self._packed[row] is self._packed[0] else self._load(row))
        return factories

    def _load(self, row: int, into_main: bool = False) -> Any:
        if (packed := self._packed[row]) is None:
            return self._originals[row]
        return self._unpacker.unpack(packed, into_main=into_main, shared=self._shared)

    def _build(self, row: int) -> Any:
        factory = self._first.pop() if self._first else self._load(row)
        gymnasium.registry.update(self._registry)  # Each time: a factory's imports may register over them.
        env = factory()
        if self._originals:  # `[lambda: env] * n` gives each env a copy, as a fork for each would.
            if id(core := getattr(env, "unwrapped", env)) in self._returned:
                return live_envs.deepcopy(env)
            self._returned[id(core)] = core
        return env


@contextlib.contextmanager
def _blaming(row: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EnvsFailed({row: error}) from None
