"""What an admitted trainer asks of its server: links to the workers, and their replacement.

Steps and calls never come this way, but go over those links. A request is the name of a message with a dict
of its fields, tagged 1, 2, 3 and so on. The reply is a dict with the same tag, or with its negative if a
worker could not be started. Unasked, the server sends the list of dead workers, tagged 0.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, Message
from shmvec.server.portable import ServerCodec
from shmvec.server.served_workers import ServedWorkers
from shmvec.workers import faults
from shmvec.workers.options import Options

DEATHS = 0


def shm_identity() -> tuple[int, int]:
    """Equal for two processes that see the same /dev/shm, where the semaphores are."""
    found = os.stat(linux.SHM_DIR)
    return found.st_dev, found.st_ino


class _Reply(NamedTuple):
    fields: dict[str, Any]
    enclosures: Sequence[Any] = ()  #: Descriptors, which are closed here once they are sent.


class ClientSession:
    """The server's side, for one trainer. Each has the whole of `max_restarts` to spend."""

    def __init__(self, channel: Channel, served: ServedWorkers, options: Options) -> None:
        self._channel, self._served, self._options = channel, served, options
        self._codec = ServerCodec()
        self._generations = [0] * len(served.restarts)
        self._dead: list[int] = []

    def answer_next(self) -> None:
        tag, payload, _ = self._channel.receive()
        message, fields = self._codec.loads(payload)
        handlers: dict[str, Callable[..., _Reply]] = {
            "describe": self._describe,
            "attach": self._attach,
            "autopsy": self._autopsy,
            "restart": self._restart,
        }
        try:
            reply = handlers[message](**fields)
        except faults.StartFailed as failed:
            tag, reply = -tag, _Reply({"error": failed.error, "traceback": str(failed.error.__cause__ or "")})
        try:
            self.report_deaths()  # First, so that a replaced worker is never taken for dead.
            self._channel.send(Message(tag, self._codec.dumps(reply.fields), reply.enclosures))
        finally:
            for enclosure in reply.enclosures:
                enclosure.close()

    def report_deaths(self) -> None:
        if (dead := self._served.supervisor.dead()) != self._dead:
            self._dead = dead
            self._channel.send(Message(DEATHS, self._codec.dumps(dead)))

    def _describe(self) -> _Reply:
        """The workers that this trainer gets. Its other requests number them in this order."""
        self._served.repair()
        return _Reply(
            {
                "splits": self._served.supervisor.splits,
                "specs": [tuple(spec) for spec in self._served.specs],
                "accelerated": [getattr(spec, "accelerated", ()) for spec in self._served.supervisor.specs],
                "kind": self._served.kind,
                "pids": self._served.supervisor.pids(),
                "step_timeout": self._options.step_timeout,
                "start_timeout": self._options.start_timeout,
                "max_restarts": self._options.max_restarts,
                "shm": shm_identity(),
            }
        )

    def _attach(self, worker: int) -> _Reply:
        channel, control, semaphores = self._served.lend(worker)
        return _Reply({"semaphores": semaphores}, [channel, control])

    def _autopsy(self, worker: int, hung: bool) -> _Reply:
        exitcode, stack = self._served.supervisor.autopsy(worker, hung)
        return _Reply({"exitcode": exitcode, "stack": stack})

    def _restart(self, worker: int, generation: int, reason: str, max_restarts: int) -> _Reply:
        """The new worker's process id is None if no restart is left."""
        if sum(self._generations) - self._generations[worker] + generation > max_restarts:
            self._served.note_failure(worker)
            return _Reply({"pid": None})
        self._generations[worker] = generation
        self._served.replace({worker: reason})
        return _Reply({"pid": self._served.supervisor.pids()[worker]})
