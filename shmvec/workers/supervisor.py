"""The supervisor owns the workers: it starts, replaces and ends them. It is never on the hot path."""

import logging
import math
import os
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from shmvec.context.libraries import import_libraries
from shmvec.envs.block import EnvSpec
from shmvec.ipc import linux
from shmvec.ipc.channel import wait_readable
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.process import Child
from shmvec.ipc.segment import sweep_names
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import Codec, ParentCodec
from shmvec.workers import faults
from shmvec.workers.factories import Factory, check_factories, common_block_factory
from shmvec.workers.handles import InlineWiring, InlineWorker, ProcessWorker, Wiring, WorkerKilled
from shmvec.workers.launcher import Launcher
from shmvec.workers.options import Options, check_seconds, split_evenly

#: How long a worker that is told to close may stay in its job, so that it is gone within 3 s.
LEAVE_SECONDS = 2.5

log = logging.getLogger("shmvec")


@runtime_checkable
class Supervision(Protocol):
    """What a client needs of a supervisor, be it in the same process or in a server."""

    splits: list[range]  #: The envs of each worker.
    specs: list[EnvSpec]  #: One for each env.
    restarts: list[int]  #: How often each worker has been replaced.
    max_restarts: int
    step_timeout: float
    start_timeout: float
    codec: Codec  #: The client's side of what sessions speak.

    def pids(self) -> list[int | None]:
        """For each worker; None for one in the caller's process."""

    def attach(self, worker: int) -> Wiring | InlineWiring: ...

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

    def close(self, timeout: float | None = None) -> None: ...


class Supervisor:
    def __init__(
        self,
        env_fns: Iterable[Factory],
        options: Options,
        *,
        most_workers: int | None = None,
        launcher: Launcher | None = None,
        first_worker: int = 0,
        libraries: Sequence[str] = (),
        session_codec: str = "shmvec.pickling.codec:WorkerCodec",
    ) -> None:
        """Start the workers and wait until every env is built.

        They import `libraries` first. Several supervisors may share one `launcher`, and number their
        workers from `first_worker`.
        """
        self._factories = factories = check_factories(env_fns)
        self._options, self._first_worker, self._libraries = options, first_worker, libraries
        count = min(_worker_count(factories, options), most_workers or len(factories), len(factories))
        self._inline = {0} if count == 0 or options.caller_steps else set()
        self.splits = split_evenly(len(factories), max(count, 1))
        self.restarts, self.max_restarts = [0] * len(self.splits), options.max_restarts
        self.step_timeout = check_seconds("step_timeout", options.step_timeout)
        self.start_timeout = check_seconds("start_timeout", options.start_timeout)
        self.codec: Codec = ParentCodec()
        self.workers: dict[int, ProcessWorker | InlineWorker] = {}
        self.specs: list[EnvSpec] = []
        self._pid = os.getpid()
        self._launcher, self._owns_launcher = launcher, launcher is None
        processes = [index for index in range(len(self.splits)) if index not in self._inline]
        try:
            with explain_shortage(), faults.unwrap_start_failure():
                if processes and launcher is None:
                    sweep_names()
                    needs_copies = len(factories) > len(self.splits) or options.restart == "env"
                    self._launcher = Launcher(
                        factories,
                        options,
                        needs_copies=needs_copies,
                        libraries=libraries,
                        session_codec=session_codec,
                    )
                    self._launcher.start_template(processes, replaces=self.max_restarts > 0)
                self._start(range(len(self.splits)))
            if not self.max_restarts:
                self._close_launcher()
            for index, envs in enumerate(self.splits):
                specs = self.workers[index].specs or []
                self.specs += specs * (len(envs) // len(specs))
        except BaseException:
            self._close(None, 0.5)  # Brief: the others may be in the middle of a long construction.
            raise

    @property
    def children(self) -> list[Child]:
        return [worker.child for worker in self._processes().values()]

    def pids(self) -> list[int | None]:
        processes = self._processes()
        return [processes[i].child.pid if i in processes else None for i in range(len(self.splits))]

    def attach(self, worker: int) -> Wiring | InlineWiring:
        return self.workers[worker].attach()

    def listen(self, worker: int) -> None:
        if isinstance(handle := self.workers[worker], ProcessWorker):
            handle.listen()

    def dead(self) -> list[int]:
        processes = self._processes()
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
            log.warning("restarting worker %d (%d of %d): %s", worker, total, self.max_restarts, reason)
        self.restarts[worker] = generation
        self.replace([worker])
        return True

    def replace(self, workers: Sequence[int]) -> None:
        """End these workers and start others, whatever `max_restarts` says. Raises `StartFailed`."""
        for error in self._stop([self.workers[worker] for worker in workers], None, LEAVE_SECONDS):
            log.warning("an env of a failed worker could not close: %s", faults.headline(error))
        with explain_shortage():
            self._start(workers)

    def close(self, timeout: float | None = None) -> None:
        """Give each env `close_timeout` to close, or all of them `timeout`. Then kill what is left."""
        self._close(timeout, LEAVE_SECONDS)

    def _close(self, timeout: float | None, to_begin: float) -> None:
        if os.getpid() != self._pid:
            return
        try:
            problems = self._stop(list(self.workers.values()), timeout, to_begin)
        finally:
            self._close_launcher()
            self._launcher = None  # With it go the factories' files and arrays.
        for error in problems:
            notes = " ".join(getattr(error, "__notes__", ()))
            killed = isinstance(error, WorkerKilled)
            warnings.warn(
                str(error) if killed else f"an env's close() failed with {error!r}. {notes}", stacklevel=3
            )

    def _close_launcher(self) -> None:
        if self._launcher is not None and self._owns_launcher:
            self._launcher.close()

    def _processes(self) -> dict[int, ProcessWorker]:
        return {i: worker for i, worker in sorted(self.workers.items()) if isinstance(worker, ProcessWorker)}

    def _start(self, indices: Sequence[int]) -> None:
        starting, launcher = [], self._launcher
        for index in sorted(indices, key=self._inline.__contains__):  # Processes build meanwhile.
            envs = self.splits[index]
            if index in self._inline:
                import_libraries(self._libraries)
                factories = self._factories[envs.start : envs.stop]
                self.workers[index] = InlineWorker(factories, envs, self._options.worker_init)
            else:
                assert launcher is not None
                home = self._options.home_of(index, len(self.splits))
                child = launcher.start(self._first_worker + index, envs, home)
                self.workers[index] = worker = ProcessWorker(
                    index, envs, child, self.start_timeout, launcher.hear
                )
                starting.append(worker)
        while starting := [worker for worker in starting if not worker.poll_start()]:
            wait_readable([worker.child.channel for worker in starting], 0.05)
        if launcher is not None and self._owns_launcher:
            launcher.warn_of_differences()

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
                    problems += worker.close()
            while closing:
                overdue = waited.elapsed() > in_all
                for worker in [each for each in closing if each.poll_close(to_begin, for_each) or overdue]:
                    worker.note_kill(limit)
                    worker.child.kill_tree()
                    closing = [each for each in closing if each is not worker]
                if closing:
                    time.sleep(0.002)
        finally:
            for worker in processes:
                worker.child.kill_tree()
            for worker in processes:
                problems += worker.destroy()
        return problems


def _worker_count(factories: Sequence[Factory], options: Options) -> int:
    if options.num_workers is not None:
        return options.num_workers
    maker = common_block_factory(factories)
    cores = linux.usable_cores()
    if maker is None:
        return cores
    needs_process = options.step_timeout is not None or options.max_restarts > 0
    return max(maker.default_workers(len(factories), cores), int(needs_process))
