"""The supervisor owns the workers: it starts, replaces and ends them. It is never on the hot path."""

import logging
import os
import time
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, runtime_checkable

from shmvec.engine import faults
from shmvec.engine import worker as worker_module
from shmvec.engine.factories import (
    Factory,
    check_factories,
    common_block_factory,
    pack_factories,
    pack_registry,
)
from shmvec.engine.handles import InlineWiring, InlineWorker, ProcessWorker, Wiring
from shmvec.engine.options import Options, check_seconds, split_evenly
from shmvec.envs.block import EnvSpec
from shmvec.errors import ShmvecError
from shmvec.ipc import linux
from shmvec.ipc.channel import wait_readable
from shmvec.ipc.codec import Codec, ParentCodec
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.process import Child
from shmvec.ipc.segment import sweep_names

CLOSE_SECONDS = 3.0

log = logging.getLogger("shmvec")


@runtime_checkable
class Supervision(Protocol):
    """What a client needs of a supervisor, be it in the same process or in a server."""

    splits: list[range]  #: The envs of each worker.
    specs: list[EnvSpec]  #: One for each env.
    restarts: list[int]  #: How often each worker has been replaced.
    step_timeout: float
    codec: Codec  #: The client's side of what sessions speak.

    def pids(self) -> list[int | None]:
        """For each worker; None for one in the caller's process."""

    def attach(self, worker: int) -> Wiring | InlineWiring: ...

    def dead(self) -> list[int]:
        """The workers whose process has ended."""

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        """A worker's exit code and last stack. It is killed if it still runs."""

    def restart(self, worker: int, generation: int, reason: str) -> bool:
        """Make this the worker's restart number `generation`, or return False if none is left.

        Raises `StartFailed` if the replacement cannot be built. Asking twice for one generation counts once.
        """

    def close(self, timeout: float = CLOSE_SECONDS) -> None: ...


class Supervisor:
    def __init__(
        self,
        env_fns: Iterable[Factory],
        options: Options,
        *,
        most_workers: int | None = None,
        session_codec: str = "shmvec.ipc.codec:WorkerCodec",
    ) -> None:
        """Start the workers and wait until every env is built."""
        self._factories = factories = check_factories(env_fns)
        self._options, self._session_codec = options, session_codec
        count = min(_worker_count(factories, options), most_workers or len(factories), len(factories))
        self._inline = {0} if count == 0 or options.caller_steps else set()
        self.splits = split_evenly(len(factories), max(count, 1))
        self.restarts = [0] * len(self.splits)
        self.step_timeout = check_seconds("step_timeout", options.step_timeout)
        self.codec: Codec = ParentCodec()
        self.workers: dict[int, ProcessWorker | InlineWorker] = {}
        self.specs: list[EnvSpec] = []
        self._pid, self._cwd = os.getpid(), os.getcwd()
        if len(self._inline) < len(self.splits):
            sweep_names()
            self._pack()
        try:
            with faults.unwrap_start_failure():
                self._start(range(len(self.splits)))
            for index, envs in enumerate(self.splits):
                specs = self.workers[index].specs or []
                self.specs += specs * (len(envs) // len(specs))
        except BaseException:
            self.close(0.5)  # Brief: the others may be in the middle of a long construction.
            raise

    @property
    def children(self) -> list[Child]:
        return [worker.child for worker in self._processes().values()]

    def pids(self) -> list[int | None]:
        processes = self._processes()
        return [processes[i].child.pid if i in processes else None for i in range(len(self.splits))]

    def attach(self, worker: int) -> Wiring | InlineWiring:
        return self.workers[worker].attach()

    def dead(self) -> list[int]:
        return [index for index, worker in self._processes().items() if not worker.child.is_alive()]

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        return self._processes()[worker].autopsy(hung)

    def restart(self, worker: int, generation: int, reason: str) -> bool:
        total = sum(self.restarts) - self.restarts[worker] + generation
        if total > self._options.max_restarts:
            return False
        if generation > self.restarts[worker]:
            log.warning(
                "restarting worker %d (%d of %d): %s", worker, total, self._options.max_restarts, reason
            )
        self.restarts[worker] = generation
        self.replace([worker])
        return True

    def replace(self, workers: Sequence[int]) -> None:
        """End these workers and start others, whatever `max_restarts` says. Raises `StartFailed`."""
        for error in _stop([self.workers[worker] for worker in workers], CLOSE_SECONDS):
            log.warning("an env of a failed worker could not close: %s", faults.headline(error))
        self._start(workers)

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Give the envs `timeout` seconds in all to close, then kill what is left."""
        if os.getpid() == self._pid:
            for error in _stop(list(self.workers.values()), timeout):
                notes = " ".join(getattr(error, "__notes__", ()))
                warnings.warn(f"an env's close() failed with {error!r}. {notes}", stacklevel=2)

    def _processes(self) -> dict[int, ProcessWorker]:
        return {i: worker for i, worker in sorted(self.workers.items()) if isinstance(worker, ProcessWorker)}

    def _pack(self) -> None:
        self._start_method = self._options.start_method
        self._packed: list[bytes] | None = None
        try:
            self._packed = pack_factories(self._factories)
        except Exception as error:
            if self._start_method is None:
                warnings.warn(
                    f"an env factory cannot be pickled ({error}), so the workers are forked, which can "
                    "deadlock once this process has used torch, OpenMP or OpenGL. Create that object inside "
                    'the factory, or pass start_method="fork".',
                    stacklevel=5,
                )
                self._start_method = "fork"
            elif self._start_method != "fork":
                raise ShmvecError(
                    f"an env factory cannot be pickled ({error}), which start method {self._start_method!r} "
                    'needs. Create that object inside the factory, or use "fork".'
                ) from error
        self._registry = [] if self._start_method == "fork" else pack_registry()

    def _start(self, indices: Sequence[int]) -> None:
        starting = []
        with explain_shortage():
            for index in sorted(indices, key=self._inline.__contains__):  # Processes build meanwhile.
                envs = self.splits[index]
                if index in self._inline:
                    self.workers[index] = InlineWorker(self._factories[envs.start : envs.stop], envs)
                else:
                    self.workers[index] = worker = self._launch(index, envs)
                    starting.append(worker)
            while starting := [worker for worker in starting if not worker.poll_start()]:
                wait_readable([worker.child.channel for worker in starting], 0.05)

    def _launch(self, index: int, envs: range) -> ProcessWorker:
        options, mine = self._options, slice(envs.start, envs.stop)
        launch = worker_module.Launch(
            envs,
            self._packed and self._packed[mine],
            self._registry,
            options.worker_threads if self._start_method else None,
            options.core_of(index),
            options.home_of(index, len(self.splits)),
            self._cwd,
            self._session_codec,
        )
        inherited = None if self._packed else self._factories[mine]
        child = Child(worker_module.main, options.environ_of(index), self._start_method, inherited)
        return ProcessWorker(index, launch, child, check_seconds("start_timeout", options.start_timeout))


def _worker_count(factories: Sequence[Factory], options: Options) -> int:
    if options.num_workers is not None:
        return options.num_workers
    maker = common_block_factory(factories)
    cores = linux.usable_cores()
    if maker is None:
        return cores
    needs_process = options.step_timeout is not None or options.max_restarts > 0
    return max(maker.default_workers(len(factories), cores), int(needs_process))


def _stop(workers: list[Any], timeout: float) -> list[Exception]:
    """End these workers, whatever state they are in. Returns what their envs' `close` raised."""
    processes = [worker for worker in workers if isinstance(worker, ProcessWorker)]
    deadline = time.monotonic() + timeout
    errors = []
    try:
        for worker in processes if timeout > 0 else ():
            worker.child.note_descendants()
            worker.ask_to_close()
        for worker in workers:
            if isinstance(worker, InlineWorker):
                errors += worker.close()
        for worker in processes:
            while worker.child.is_alive() and time.monotonic() < deadline:
                worker.child.join(0.01)
                errors += worker.close_errors()
            errors += worker.close_errors()
    finally:
        for worker in processes:
            worker.child.kill_tree()
        for worker in processes:
            worker.child.destroy()
            worker.words = None
    return errors
