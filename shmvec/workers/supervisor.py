"""The supervisor owns the workers: it starts, replaces and ends them. It is never on the hot path."""

import contextlib
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from shmvec.context.libraries import import_libraries
from shmvec.envs.block import EnvSpec
from shmvec.ipc import linux
from shmvec.ipc.channel import wait_readable
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.interpreter import reap_abandoned
from shmvec.ipc.process import Child
from shmvec.ipc.segment import sweep_names
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import Codec, ParentCodec
from shmvec.workers import faults
from shmvec.workers.factories import Factory, check_factories, common_block_factory
from shmvec.workers.handles import Alias, InlineWorker, ProcessWorker, WorkerKilled
from shmvec.workers.inline_link import InlineWiring
from shmvec.workers.launcher import Launcher
from shmvec.workers.link import Common, Link, Wiring
from shmvec.workers.options import Options, check_seconds, split_evenly

#: How long a worker that is told to close may stay in its order, so that it is gone within 3 s.
LEAVE_SECONDS = 2.5

log = logging.getLogger("shmvec")


class Attachment(Protocol):
    def link(self, worker: int, common: Common) -> Link: ...


@runtime_checkable
class Supervision(Protocol):
    """What a group needs of a supervisor: one in the same process, a server's, or Ray's."""

    splits: list[range]  #: The envs of each worker.
    specs: list[EnvSpec]  #: One for each env.
    restarts: list[int]  #: How often each worker has been replaced.
    max_restarts: int
    step_timeout: float
    start_timeout: float
    codec: Codec  #: The client's side of what sessions speak.

    def pids(self) -> list[int | None]:
        """For each worker; None for one in the caller's process."""

    def name(self, worker: int) -> str:
        """What errors call it."""

    def attach(self, worker: int) -> Attachment: ...

    def listen(self, worker: int) -> None:
        """Act on what a worker has sent to its supervisor, such as log records."""

    def dead(self) -> list[int]:
        """The workers whose process has ended, or stays stopped. It listens to all."""

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        """A worker's exit code and last stack. It is killed if it still runs."""

    def restart(self, worker: int, generation: int, reason: str, rebuilds: int) -> bool:
        """Make this the worker's restart number `generation`, or return False if none is left.
        `rebuilds` restarts have been used for single envs.

        Raises `StartFailed` if the replacement cannot be built. Asking twice for one generation counts once.
        """

    def recycle(self, workers: Sequence[int]) -> None:
        """Replace these workers, which have not failed. It uses no restart. Raises `StartFailed`."""

    def remove(self, workers: Sequence[int]) -> None:
        """End these workers for good."""

    def close(self, timeout: float | None = None) -> None: ...


class Supervisor:
    """Several threads may use it at once, if no two of them use the same worker."""

    def __init__(
        self,
        env_fns: Iterable[Factory] | None,
        options: Options,
        *,
        most_workers: int | None = None,
        libraries: Sequence[str] = (),
        session_codec: str = "shmvec.pickling.codec:WorkerCodec",
    ) -> None:
        """Start the workers, which import `libraries` first, and wait until every env is built.

        Without `env_fns` it starts none. `add` then starts workers that hold a `Resident`, numbered from 1.
        """
        self.factories = factories = [] if env_fns is None else check_factories(env_fns)
        self._options, self._libraries, self._session_codec = options, libraries, session_codec
        self._first_index = int(env_fns is None)
        self.splits: list[range] = []
        self.restarts: list[int] = []
        self.specs: list[EnvSpec] = []
        self.max_restarts = options.max_restarts
        self.step_timeout = check_seconds("step_timeout", options.step_timeout)
        self.start_timeout = check_seconds("start_timeout", options.start_timeout)
        self.codec: Codec = ParentCodec()
        self.workers: dict[int, ProcessWorker | InlineWorker] = {}
        #: Called while envs close, so that a supervisor of this process can tell that from a hang.
        self.on_progress: Callable[[], None] = lambda: None
        #: Called while it waits for a worker to start or to attach. It may raise, to end that wait.
        self.while_waiting: Callable[[], None] = lambda: None
        self.aliases: dict[int, Alias] = {}  #: For the workers whose client has a numbering of its own.
        self._pid = os.getpid()
        self._launcher: Launcher | None = None
        self._inline: set[int] = set()
        if env_fns is None:
            return
        count = min(_worker_count(factories, options), most_workers or len(factories), len(factories))
        self._inline = {0} if count == 0 or options.caller_steps else set()
        try:
            self._add(split_evenly(len(factories), max(count, 1)), replaces=self.max_restarts > 0)
            self.warn_of_differences()
            if self._launcher is not None and not self.max_restarts:
                self._launcher.close()
            for index, envs in enumerate(self.splits):
                specs = self.workers[index].specs or []
                self.specs += specs * (len(envs) // len(specs))
        except BaseException:
            self._close(None, 0.5)  # Brief: the others may be in the middle of a long construction.
            raise

    def add(self, count: int) -> None:
        """Start workers that have no envs. If that fails, their places stay, for `remove`."""
        self._add([range(0)] * count, replaces=True)

    def _add(self, splits: Sequence[range], replaces: bool) -> None:
        added = range(len(self.splits), len(self.splits) + len(splits))
        self.restarts += [0] * len(splits)
        self.splits += splits
        processes = [self._first_index + index for index in added if index not in self._inline]
        with explain_shortage(), faults.unwrap_start_failure():
            if processes and self._launcher is None:
                sweep_names()
                self._launcher = Launcher(
                    self.factories,
                    self._options,
                    needs_copies=len(self.factories) > len(splits) or self._options.restart == "env",
                    libraries=self._libraries,
                    session_codec=self._session_codec,
                )
                self._launcher.start_template(processes, replaces)
            self._start(added)

    def warn_of_differences(self) -> None:
        if self._launcher is not None:
            self._launcher.warn_of_differences()

    def name(self, worker: int) -> str:
        return f"worker {self._first_index + worker}"

    @property
    def children(self) -> list[Child]:
        return [worker.child for worker in self._processes().values()]

    def pids(self) -> list[int | None]:
        processes = self._processes()
        return [processes[i].child.pid if i in processes else None for i in range(len(self.splits))]

    def attach(self, worker: int, patience: float = math.inf) -> Wiring | InlineWiring:
        if isinstance(handle := self.workers[worker], InlineWorker):
            return handle.attach()
        handle.alias = self._alias(worker)
        return handle.attach(patience, self.while_waiting)

    def listen(self, worker: int) -> None:
        if isinstance(handle := self.workers[worker], ProcessWorker):
            handle.listen()

    def dead(self, among: Sequence[int] | None = None) -> list[int]:
        processes = self._processes(among)
        lost = [index for index, worker in processes.items() if worker.is_lost()]
        for worker in processes.values():
            worker.listen()
        return lost

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        return self._processes()[worker].autopsy(hung)

    def restart(self, worker: int, generation: int, reason: str, rebuilds: int) -> bool:
        total = sum(self.restarts) - self.restarts[worker] + generation + rebuilds
        if total > self.max_restarts:
            return False
        if generation > self.restarts[worker]:
            log.warning("restarting %s (%d of %d): %s", self.name(worker), total, self.max_restarts, reason)
        self.restarts[worker] = generation
        self.replace([worker])
        return True

    def recycle(self, workers: Sequence[int]) -> None:
        assert self._launcher is not None
        if self.max_restarts:
            return self.replace(workers)
        with contextlib.closing(self._launcher):  # It has kept no template, and needs one only for now.
            self._launcher.start_template(workers, replaces=False)
            self.replace(workers)

    def replace(self, workers: Sequence[int]) -> None:
        """End these workers and start others, whatever `max_restarts` says. Raises `StartFailed`."""
        for error in self._stop([self.workers[worker] for worker in workers], None, LEAVE_SECONDS):
            log.warning("an env of a replaced worker could not close: %s", faults.headline(error))
        with explain_shortage():
            self._start(workers)
        self.warn_of_differences()

    def remove(self, workers: Sequence[int]) -> None:
        problems = self._stop(
            [self.workers[each] for each in workers if each in self.workers], None, LEAVE_SECONDS
        )
        self.workers = {index: worker for index, worker in self.workers.items() if index not in workers}
        warn_of_closing(problems)

    def close(self, timeout: float | None = None) -> None:
        """Give each env `close_timeout` to close, or all of them `timeout`. Then kill what is left."""
        self._close(timeout, LEAVE_SECONDS)

    def _close(self, timeout: float | None, to_begin: float) -> None:
        if os.getpid() != self._pid:
            return
        try:
            problems = self._stop(list(self.workers.values()), timeout, to_begin)
        finally:
            if self._launcher is not None:
                self._launcher.close()
            self._launcher = None  # With it go the factories' files and arrays.
        warn_of_closing(problems)

    def _processes(self, among: Sequence[int] | None = None) -> dict[int, ProcessWorker]:
        indices = sorted(self.workers) if among is None else among
        return {i: worker for i in indices if isinstance(worker := self.workers.get(i), ProcessWorker)}

    def _alias(self, worker: int) -> Alias:
        return self.aliases.get(worker) or Alias(self.name(worker), self.splits[worker])

    def _start(self, indices: Sequence[int]) -> None:
        starting, launcher = [], self._launcher
        for index in sorted(indices, key=self._inline.__contains__):  # Processes build meanwhile.
            envs = self.splits[index]
            if index in self._inline:
                import_libraries(self._libraries)
                factories = self.factories[envs.start : envs.stop]
                options = self._options
                self.workers[index] = InlineWorker(factories, envs, options.worker_init, options.accelerate)
            else:
                assert launcher is not None
                home = self._options.home_of(index, len(self.splits)) if envs else None
                alias = self._alias(index)
                child = launcher.start(self._first_index + index, envs, alias.envs, home)
                self.workers[index] = worker = ProcessWorker(
                    self.name(index), envs, child, self.start_timeout, launcher.hear
                )
                worker.alias = alias
                starting.append(worker)
        while starting := [worker for worker in starting if not worker.poll_start()]:
            self.while_waiting()
            wait_readable([worker.child.channel for worker in starting], 0.05)

    def _stop(self, workers: list[Any], timeout: float | None, to_begin: float) -> list[Exception]:
        """End these workers, whatever state they are in. Returns what went wrong in closing their envs."""
        processes = [worker for worker in workers if isinstance(worker, ProcessWorker)]
        for_each = check_seconds("close_timeout", self._options.close_timeout)
        limit, in_all, waited = f"close_timeout={for_each:g} s", math.inf, Stopwatch()
        if timeout is not None:
            limit, in_all, to_begin, for_each = f"timeout={timeout:g} s in all", timeout, math.inf, math.inf
        problems = []
        try:
            closing = processes if in_all > 0 else []
            for worker in closing:
                worker.child.note_descendants()
                worker.ask_to_close()
            for worker in workers:
                if isinstance(worker, InlineWorker):
                    problems += worker.close(self.on_progress)
            while closing:
                overdue = waited.elapsed() > in_all
                for worker in [each for each in closing if each.poll_close(to_begin, for_each) or overdue]:
                    worker.note_kill(limit)
                    worker.child.kill_tree()
                    closing = [each for each in closing if each is not worker]
                if closing:
                    time.sleep(0.002)
                    self.on_progress()
        finally:
            for worker in processes:
                worker.child.kill_tree()
            for worker in processes:
                problems += worker.destroy()
            reap_abandoned()
        return problems


def warn_of_closing(problems: Iterable[Exception]) -> None:
    for error in problems:
        notes = " ".join(getattr(error, "__notes__", ()))
        killed = isinstance(error, WorkerKilled)
        warnings.warn(
            str(error) if killed else f"an env's close() failed with {error!r}. {notes}", stacklevel=4
        )


def _worker_count(factories: Sequence[Factory], options: Options) -> int:
    if options.num_workers is not None:
        return options.num_workers
    maker = common_block_factory(factories)
    cores = linux.usable_cores()
    if maker is None:
        return cores
    needs_process = options.step_timeout is not None or options.max_restarts > 0
    return max(maker.default_workers(len(factories), cores), int(needs_process))
