"""A server's workers, which outlast its trainers: lending them, getting them back, counting their work."""

import contextlib
import dataclasses
import functools
import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from shmvec.envs.block import BlockFactory, EnvSpec
from shmvec.envs.spaces import same_space
from shmvec.errors import ShmvecError
from shmvec.ipc.semaphore import unlink_semaphore
from shmvec.server.env_kinds import build_served
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.factories import Factory
from shmvec.workers.handles import Alias, ProcessWorker
from shmvec.workers.link import Wiring
from shmvec.workers.options import Options
from shmvec.workers.supervisor import Supervisor

POLL_SECONDS = 0.1  #: How soon a worker's death is noticed.

log = logging.getLogger("shmvec")


class _Counters(NamedTuple):
    """A worker's counters start anew with each link. Replaced whole, since another thread reads it."""

    steps: int = 0
    busy_ns: int = 0
    words: memoryview = memoryview(bytes(p.CONTROL_BYTES)).cast("q")

    def now(self) -> tuple[int, int]:
        return self.steps + self.words[p.STEPS], self.busy_ns + self.words[p.BUSY_NS]


@dataclasses.dataclass
class _Record:
    """What is known of a worker and those before it. Only the thread that has reserved it writes here."""

    counters: _Counters = dataclasses.field(default_factory=_Counters)
    restarts: int = 0
    loading: bool = False
    used: bool = False  #: Whether a trainer has had its present envs.
    broken: str | None = None  #: Why it must be replaced.
    retry: bool = True  #: False after a repair has failed: the next waits for a trainer.
    semaphores: list[str] = dataclasses.field(default_factory=list)


class ServedWorkers:
    """A thread reserves workers before it uses them, so whatever it waits for holds up no other worker."""

    def __init__(self, env_fns: Sequence[Factory], options: Options, drain_timeout: float) -> None:
        """Start the workers, and wait until every env is built. None may be in this process."""
        factories = [
            fn if isinstance(fn, BlockFactory) else functools.partial(build_served, fn) for fn in env_fns
        ]
        self.supervisor = Supervisor(
            factories,
            dataclasses.replace(options, max_restarts=sys.maxsize),  # Each trainer has a budget of its own.
            session_codec="shmvec.server.portable:ServerCodec",
        )
        self._drain_timeout = drain_timeout
        self._records = [_Record() for _ in self.supervisor.splits]
        self._reserved: set[int] = set()
        self._released = threading.Condition()  # Over `_reserved`.

    @property
    def loading(self) -> bool:
        return any(record.loading for record in self._records)

    def is_sound(self, worker: int) -> bool:
        return self._records[worker].broken is None

    def workers(self) -> list[dict[str, Any]]:
        """Counters since the server started. Any thread may ask."""
        rows = zip(self.supervisor.pids(), self.supervisor.splits, self._records, strict=True)
        return [
            {"pid": pid, "envs": len(envs), "steps": steps, "busy_seconds": busy / 1e9, "restarts": restarts}
            for pid, envs, record in rows
            for steps, busy, restarts in [(*record.counters.now(), record.restarts)]
        ]

    @contextlib.contextmanager
    def reserved(self, workers: Sequence[int], while_waiting: Callable[[], None]) -> Iterator[None]:
        """Wait until no other thread uses these workers, and number them and their envs from 0, for a
        trainer. At the end they are recalled from it."""
        with self._released:
            while not self._reserved.isdisjoint(workers):
                while_waiting()
                self._released.wait(POLL_SECONDS)
            self._reserved.update(workers)
        try:
            start = 0
            for position, worker in enumerate(workers):
                envs = range(start, start := start + len(self.supervisor.splits[worker]))
                self.supervisor.aliases[worker] = Alias(f"worker {position}", envs)
            yield
            self._recall(workers)
        finally:
            for worker in workers:
                self.supervisor.aliases.pop(worker, None)
                self._records[worker].retry = True
            self._release(workers)

    def repair_idle(self) -> None:
        """Listen to the workers that nobody has reserved, and replace those that are dead or broken."""
        with self._released:
            idle = [worker for worker in range(len(self._records)) if worker not in self._reserved]
            dead = self.supervisor.dead(idle)
            due = [w for w in idle if self._records[w].retry and (w in dead or not self.is_sound(w))]
            self._reserved.update(due)
        try:
            self.repair(due)
        except faults.StartFailed as failed:
            log.error("the envs could not be built again: %s", faults.headline(failed.error))
            for worker in due:
                self._records[worker].retry = False
        finally:
            self._release(due)

    def close(self) -> None:
        """Once no thread has any reserved."""
        self.supervisor.close()
        self._sweep(range(len(self._records)))

    # The rest is for workers that the calling thread has reserved.

    def describe(self, workers: Sequence[int]) -> dict[str, Any]:
        """Their envs, as their trainer is to see them."""
        splits = [self.supervisor.aliases[worker].envs for worker in workers]
        specs: list[EnvSpec] = []
        for worker, envs in zip(workers, splits, strict=True):
            own = self._handle(worker).specs or []
            specs += own * (len(envs) // len(own))
        return {
            "splits": splits,
            "specs": _share_spaces(specs),
            "accelerated": [getattr(spec, "accelerated", ()) for spec in specs],
        }

    def lend(self, worker: int, patience: float = math.inf) -> Wiring:
        record = self._records[worker]
        wiring = cast(Wiring, self.supervisor.attach(worker, patience))
        words = self._handle(worker).words
        assert words is not None
        record.counters, record.used = _Counters(*record.counters.now(), words), True
        record.semaphores += wiring.semaphores
        return wiring

    def replace(self, reasons: Mapping[int, str | None]) -> None:
        """Replace these workers. One without a reason has not failed, and counts as no restart.

        Raises `StartFailed`, and then they stay due for `repair`.
        """
        records = [self._records[worker] for worker in reasons]
        for record, (worker, reason) in zip(records, reasons.items(), strict=True):
            if reason is None:
                log.info("building the envs of worker %d anew", worker)
            else:
                log.warning("restarting worker %d: %s", worker, reason)
                record.restarts += 1
            record.broken, record.loading, record.used = "its last restart failed", True, False
        try:
            self.supervisor.replace(list(reasons))
            for record in records:
                record.broken = None
        except (ShmvecError, OSError) as error:  # The server is out of descriptors, processes or memory.
            raise faults.StartFailed(error) from None
        finally:
            for record in records:
                record.loading = False

    def repair(self, workers: Sequence[int], fresh: bool = False) -> None:
        """Replace those that are dead or broken, and with `fresh` those that a trainer has used.

        Raises `StartFailed`.
        """
        self._note_deaths(workers)
        records = {worker: self._records[worker] for worker in workers}
        if due := {w: each.broken for w, each in records.items() if each.broken or (fresh and each.used)}:
            self.replace(due)

    def note_failure(self, worker: int) -> None:
        """A trainer has given up on this worker. Envs that raised in a step are kept, for the trainer may
        be at fault and the next one resets them. Those that cannot be reset are of no further use."""
        record = self._records[worker]
        words = record.counters.words
        seq = words[p.STARTED]
        if seq > words[p.FINISHED] and words[p.QUEUE + 2 * (seq % p.DEPTH)] & p.RESET:
            record.broken = "its envs could not be reset"

    def _recall(self, workers: Sequence[int]) -> None:
        """Wait until each worker has left its link, or is due for `repair`."""
        linked = {w: words for w in workers if (words := self._handle(w).words) is not None}
        for words in linked.values():
            words[p.DISMISSED] = 1
        deadline = time.monotonic() + self._drain_timeout
        for worker in linked:
            record, was_alive = self._records[worker], self._handle(worker).child.is_alive()
            try:
                # It takes a new link only once it has left the old one. An idle one needs a moment too.
                self.lend(worker, max(deadline - time.monotonic(), 1.0)).channel.close()
            except faults.StartFailed:
                if was_alive and record.broken is None:
                    record.broken = "it did not come back from its last trainer's step or call"
        self._note_deaths(workers)  # Now, so that the next lease can avoid them.
        self._sweep(workers)

    def _note_deaths(self, workers: Sequence[int]) -> None:
        for worker in self.supervisor.dead(workers):
            if self.is_sound(worker):  # After a failed restart, there may be no process left to examine.
                exitcode, _ = self.supervisor.autopsy(worker, False)
                self._records[worker].broken = f"it ended with exit code {exitcode}"

    def _release(self, workers: Iterable[int]) -> None:
        with self._released:
            self._reserved.difference_update(workers)
            self._released.notify_all()

    def _handle(self, worker: int) -> ProcessWorker:
        return cast(ProcessWorker, self.supervisor.workers[worker])

    def _sweep(self, workers: Iterable[int]) -> None:
        """A trainer removes its semaphores' names itself, unless it is killed while it links up."""
        for worker in workers:
            while names := self._records[worker].semaphores:
                unlink_semaphore(names.pop())


def _share_spaces(specs: Sequence[EnvSpec]) -> list[tuple[Any, ...]]:
    """Compare spaces here, where custom ones have their `__eq__`. Equal ones then cross as one."""
    shared: dict[int, Any] = {}
    for spec in specs:
        for own, first in zip(spec[:2], specs[0][:2], strict=True):
            if id(own) not in shared:
                shared[id(own)] = first if same_space(own, first) else own
    return [(shared[id(spec[0])], shared[id(spec[1])], *spec[2:]) for spec in specs]
