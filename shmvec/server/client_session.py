"""What an admitted trainer asks of its server: links to the workers, and their replacement.

Steps and calls never come this way, but go over those links. A request is the name of a message with a dict
of its fields, tagged 1, 2, 3 and so on. The reply is a dict with the same tag, or with its negative if a
worker could not be started. Unasked, the server sends the list of dead workers, tagged 0. All of these number
the workers of the lease from 0, so none can name another trainer's.
"""

import logging
import os
from collections.abc import Callable
from typing import Any

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.server.leases import Trainer
from shmvec.server.portable import ServerCodec
from shmvec.server.served_workers import POLL_SECONDS, ServedWorkers
from shmvec.workers import faults
from shmvec.workers.options import Options

DEATHS = 0

#: The descriptors under "enclosures" go along with the rest, and are closed here once they are sent.
_Reply = dict[str, Any]

log = logging.getLogger("shmvec")


def shm_identity() -> tuple[int, int]:
    """Equal for two processes that see the same /dev/shm, where the semaphores are."""
    found = os.stat(linux.SHM_DIR)
    return found.st_dev, found.st_ino


class ClientSession:
    """The server's side, for one trainer whose workers are reserved. The trainer counts its own restarts."""

    def __init__(self, trainer: Trainer, served: ServedWorkers, options: Options) -> None:
        self._trainer, self._served, self._options = trainer, served, options
        self._channel, self._codec = Channel(trainer.connection), ServerCodec()
        self._workers, self._supervisor = trainer.workers, served.supervisor
        self._dead: list[int] = []

    def run(self) -> None:
        """Answer requests until either side hangs up."""
        try:
            while True:
                if wait_readable([self._channel], POLL_SECONDS):
                    self._answer(self._channel.receive())
                else:
                    self._report_deaths()
        except ChannelClosed:
            log.info("%s has left", self._trainer)
        except Exception as error:
            log.error("dropping %s, whose request failed: %s", self._trainer, faults.headline(error))
        finally:
            self._trainer.hang_up()

    def _answer(self, request: Message) -> None:
        tag, (message, fields) = request.tag, self._codec.loads(request.payload)
        handlers: dict[str, Callable[..., _Reply]] = {
            "describe": self._describe,
            "attach": self._attach,
            "autopsy": self._autopsy,
            "replace": self._replace,
            "give_up": self._give_up,
        }
        try:
            reply = handlers[message](**fields)
        except faults.StartFailed as failed:
            tag, reply = -tag, {"error": failed.error, "traceback": str(failed.error.__cause__ or "")}
        enclosures = reply.pop("enclosures", ())
        try:
            self._report_deaths()  # First, so that a replaced worker is never taken for dead.
            self._channel.send(Message(tag, self._codec.dumps(reply), enclosures))
        finally:
            for enclosure in enclosures:
                enclosure.close()

    def _report_deaths(self) -> None:
        if (dead := self._supervisor.dead(self._workers)) != self._dead:
            self._dead = dead
            self._channel.send(Message(DEATHS, self._codec.dumps(list(map(self._workers.index, dead)))))

    def _describe(self, fresh: bool) -> _Reply:
        self._served.repair(self._workers, fresh)
        return self._served.describe(self._workers) | {
            "pids": self._pids(),
            "step_timeout": self._options.step_timeout,
            "start_timeout": self._options.start_timeout,
            "max_restarts": self._options.max_restarts,
            "shm": shm_identity(),
        }

    def _attach(self, worker: int) -> _Reply:
        channel, control, semaphores = self._served.lend(self._workers[worker])
        return {"semaphores": semaphores, "enclosures": [channel, control]}

    def _autopsy(self, worker: int, hung: bool) -> _Reply:
        exitcode, stack = self._supervisor.autopsy(self._workers[worker], hung)
        return {"exitcode": exitcode, "stack": stack}

    def _replace(self, workers: list[int], reason: str | None) -> _Reply:
        told = reason and f"{self._trainer} reports {reason}"  # It is in that trainer's numbering.
        self._served.replace({self._workers[worker]: told for worker in workers})
        return {"pids": self._pids()}

    def _give_up(self, worker: int) -> _Reply:
        self._served.note_failure(self._workers[worker])
        return {}

    def _pids(self) -> list[int | None]:
        pids = self._supervisor.pids()
        return [pids[worker] for worker in self._workers]
