"""What an admitted trainer and its server say to each other. Steps never come this way.

The trainer sends `(name, arguments)`, tagged 1, 2, 3 and so on. The reply has the same tag, or its
negative if a worker could not be started. Unasked, the server sends the list of dead workers, tagged 0.
"""

import os
from collections.abc import Sequence
from typing import Any

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, Message
from shmvec.ipc.descriptors import Descriptor
from shmvec.server import calls
from shmvec.server.portable import ServerCodec
from shmvec.server.served_workers import ServedWorkers
from shmvec.workers import faults
from shmvec.workers.options import Options

DEATHS = 0


def shm_identity() -> tuple[int, int]:
    """Equal for two processes that see the same /dev/shm, where the semaphores are."""
    found = os.stat(linux.SHM_DIR)
    return found.st_dev, found.st_ino


class ClientSession:
    """The server's side, for one trainer. Each has the whole of `max_restarts` to spend."""

    def __init__(self, channel: Channel, served: ServedWorkers, options: Options) -> None:
        self._channel, self._served, self._options = channel, served, options
        self._codec = ServerCodec()
        self._generations = [0] * len(served.restarts)
        self._dead: list[int] = []
        self._enclosures: Sequence[Any] = ()

    def answer_next(self) -> None:
        tag, payload, _ = self._channel.receive()
        name, arguments = self._codec.loads(payload)
        try:
            reply = getattr(self, f"on_{name}")(*arguments)
        except faults.StartFailed as failed:
            tag, reply = -tag, (failed.error, str(failed.error.__cause__ or ""))
        enclosures: Sequence[Descriptor]
        enclosures, self._enclosures = self._enclosures, ()
        try:
            self.report_deaths()  # First, so that a replaced worker is never taken for dead.
            self._channel.send(Message(tag, self._codec.dumps(reply), enclosures))
        finally:
            for enclosure in enclosures:
                enclosure.close()

    def report_deaths(self) -> None:
        if (dead := self._served.supervisor.dead()) != self._dead:
            self._dead = dead
            self._channel.send(Message(DEATHS, self._codec.dumps(dead)))

    def on_describe(self) -> dict[str, Any]:
        self._served.repair()
        return {
            "splits": self._served.supervisor.splits,
            "specs": [tuple(spec) for spec in self._served.specs],
            "kind": self._served.kind,
            "pids": self._served.supervisor.pids(),
            "step_timeout": self._options.step_timeout,
            "start_timeout": self._options.start_timeout,
            "max_restarts": self._options.max_restarts,
            "calls": calls.offered(),
            "shm": shm_identity(),
        }

    def on_attach(self, worker: int) -> Sequence[str]:
        channel, control, semaphores = self._served.lend(worker)
        self._enclosures = channel, control
        return semaphores

    def on_autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        return self._served.supervisor.autopsy(worker, hung)

    def on_restart(self, worker: int, generation: int, reason: str, max_restarts: int) -> int | None:
        """The new worker's process id, or None if no restart is left."""
        if sum(self._generations) - self._generations[worker] + generation > max_restarts:
            self._served.note_failure(worker)
            return None
        self._generations[worker] = generation
        self._served.replace({worker: reason})
        return self._served.supervisor.pids()[worker]
