"""A server's workers, which outlast its trainers: lending them, getting them back, counting their work."""

import dataclasses
import functools
import logging
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from shmvec.envs.block import BlockFactory, EnvSpec
from shmvec.envs.spaces import same_space
from shmvec.ipc.semaphore import unlink_semaphore
from shmvec.server.env_kinds import KIND, SINGLE_AGENT, build_served
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.factories import Factory
from shmvec.workers.handles import ProcessWorker
from shmvec.workers.link import Wiring
from shmvec.workers.options import Options
from shmvec.workers.supervisor import Supervisor

log = logging.getLogger("shmvec")


class _Counters(NamedTuple):
    """A worker's counters start anew with each link. Replaced whole, since another thread reads it."""

    steps: int = 0
    busy_ns: int = 0
    words: memoryview = memoryview(bytes(p.CONTROL_BYTES)).cast("q")

    def now(self) -> tuple[int, int]:
        return self.steps + self.words[p.STEPS], self.busy_ns + self.words[p.BUSY_NS]


class ServedWorkers:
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
        self.specs = _share_spaces(self.supervisor.specs)
        self.kind: str = self.specs[0].metadata.get(KIND, SINGLE_AGENT)
        for spec in self.specs:
            spec.metadata.pop(KIND, None)
        self.restarts = [0] * len(self.supervisor.splits)
        self.loading = False
        self._drain_timeout = drain_timeout
        self._counters = [_Counters()] * len(self.restarts)
        self._broken: dict[int, str] = {}  # Why each must be replaced.
        self._semaphores: list[str] = []

    def lend(self, worker: int, patience: float = float("inf")) -> Wiring:
        handle = self._handle(worker)
        wiring = handle.attach(patience)
        assert handle.words is not None
        self._counters[worker] = _Counters(*self._counters[worker].now(), handle.words)
        self._semaphores += wiring.semaphores
        return wiring

    def replace(self, reasons: Mapping[int, str]) -> None:
        """Replace these workers. Raises `StartFailed`, and then they stay due for `repair`."""
        for worker, reason in reasons.items():
            log.warning("restarting worker %d: %s", worker, reason)
            self.restarts[worker] += 1
            self._broken[worker] = "its last restart failed"
        self.loading = True
        try:
            self.supervisor.replace(list(reasons))
        finally:
            self.loading = False
        for worker in reasons:
            del self._broken[worker]

    def note_failure(self, worker: int) -> None:
        """A trainer has given up on this worker. Envs that raised in a step are kept, for the trainer may
        be at fault and the next one resets them. Those that cannot be reset are of no further use."""
        words = self._counters[worker].words
        seq = words[p.STARTED]
        if seq > words[p.FINISHED] and words[p.QUEUE + 2 * (seq % p.DEPTH)] & p.RESET:
            self._broken[worker] = "its envs could not be reset"

    def recall(self) -> None:
        """Wait until each worker has left its link, or is due for `repair`."""
        self._dismiss()
        deadline = time.monotonic() + self._drain_timeout
        for worker in range(len(self.restarts)):
            was_alive = self._handle(worker).child.is_alive()
            try:
                # It takes a new link only once it has left the old one. An idle one needs a moment too.
                self.lend(worker, max(deadline - time.monotonic(), 1.0)).channel.close()
            except faults.StartFailed:
                if was_alive:
                    self._broken.setdefault(
                        worker, "it did not come back from its last trainer's step or call"
                    )
        self._sweep()

    def repair(self) -> None:
        """Replace the workers that are dead or broken. Raises `StartFailed`."""
        dead = {
            w: f"it ended with exit code {self._handle(w).autopsy(False)[0]}" for w in self.supervisor.dead()
        }
        if due := dead | self._broken:
            self.replace(due)

    def workers(self) -> list[dict[str, Any]]:
        """Counters since the server started. Any thread may ask."""
        rows = zip(self.supervisor.pids(), self.supervisor.splits, self._counters, self.restarts, strict=True)
        return [
            {"pid": pid, "envs": len(envs), "steps": steps, "busy_seconds": busy / 1e9, "restarts": restarts}
            for pid, envs, metrics, restarts in rows
            for steps, busy in [metrics.now()]
        ]

    def close(self) -> None:
        self._dismiss()
        self.supervisor.close()
        self._sweep()

    def _handle(self, worker: int) -> ProcessWorker:
        return cast(ProcessWorker, self.supervisor.workers[worker])

    def _dismiss(self) -> None:
        for worker in range(len(self.restarts)):
            if (words := self._handle(worker).words) is not None:
                words[p.DISMISSED] = 1

    def _sweep(self) -> None:
        """A trainer removes its semaphores' names itself, unless it is killed while it links up."""
        while self._semaphores:
            unlink_semaphore(self._semaphores.pop())


def _share_spaces(specs: list[EnvSpec]) -> list[EnvSpec]:
    """Compare spaces here, where custom ones have their `__eq__`. Equal ones then cross as one."""
    shared: dict[int, Any] = {}
    for spec in specs:
        for own, first in zip(spec[:2], specs[0][:2], strict=True):
            if id(own) not in shared:
                shared[id(own)] = first if same_space(own, first) else own
    return [EnvSpec(shared[id(spec[0])], shared[id(spec[1])], *spec[2:]) for spec in specs]
