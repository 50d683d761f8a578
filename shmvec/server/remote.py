"""The trainer's side: a supervisor that is in a server."""

import contextlib
import itertools
import logging
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

from shmvec.envs.block import AcceleratedSpec, EnvSpec
from shmvec.errors import ShmvecError, UsageError
from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor, explain_shortage
from shmvec.pickling.codec import Codec
from shmvec.server import folder, handshake
from shmvec.server.client_session import DEATHS, shm_identity
from shmvec.server.handshake import Answer, Greeting, Version
from shmvec.server.leases import ServerBusy
from shmvec.server.portable import TrainerCodec
from shmvec.workers import faults
from shmvec.workers.link import Wiring
from shmvec.workers.options import check_seconds

log = logging.getLogger("shmvec")


def greet(name: str, wish: str, num_envs: int | None = None) -> tuple[socket.socket, Answer]:
    """A connection to a server that has granted the wish, and its answer."""
    # Not the arguments, which may hold secrets.
    program = "".join(filter(str.isprintable, os.path.basename(sys.argv[0] if sys.argv else "")))[:80]
    greeting = Greeting(Version.own(), wish, "python" if program in ("", "-", "-c") else program, num_envs)
    with contextlib.ExitStack() as undo:
        try:
            with explain_shortage():
                connection = undo.enter_context(folder.dial(name, handshake.GREETING_SECONDS))
            connection.send(handshake.pack(greeting), socket.MSG_NOSIGNAL)
            if not (packet := connection.recv(handshake.MOST_ANSWER_BYTES + 1)):
                raise ConnectionResetError
            answer = handshake.parse_answer(packet)
        except (TimeoutError, BlockingIOError):
            raise ShmvecError(
                f"the server {name!r} gave no answer within {handshake.GREETING_SECONDS:g} s; "
                "if it has been suspended, resume it"
            ) from None
        except ConnectionError:
            raise folder.NoServer(_gone(name)) from None
        except handshake.BadHandshake as error:
            raise ShmvecError(f"what answers as {name!r} is not a shmvec server: {error}") from None
        if answer.refusal:
            kind = ServerBusy if answer.busy else UsageError if "bad_field" in answer.status else ShmvecError
            raise kind(f"the server {name!r} refused: {answer.refusal}")
        undo.pop_all()
    return connection, answer


def ask_status(name: str) -> dict[str, Any]:
    connection, answer = greet(name, handshake.STATUS)
    connection.close()
    return answer.status | {
        "name": name,
        "protocol": answer.version.protocol,
        "release": answer.version.release,
    }


def _gone(name: str) -> str:
    return f"the server {name!r} has shut down, died or hung up; see its log, and start it again if need be"


def _build_spec(fields: Sequence[Any], accelerated: tuple[str, ...]) -> EnvSpec:
    spec = AcceleratedSpec(*fields)
    spec.accelerated = accelerated
    return spec


class RemoteSupervisor:
    """A `Supervision` of the workers that the server has leased to this trainer.

    Closing it only hangs up: the envs stay loaded.
    """

    def __init__(
        self, name: str, limits: dict[str, Any], num_envs: int | None = None, fresh: bool = False
    ) -> None:
        """Attach, and wait for the envs to be loaded. `limits` replace those that the server was given."""
        connection, answer = greet(name, handshake.ATTACH, num_envs)
        self._name, self._channel = name, Channel(connection)
        self._tags = itertools.count(1)
        self._dead: list[int] = []
        self.codec: Codec = TrainerCodec()
        try:
            if problem := handshake.mismatch(answer.version, Version.own()):
                raise ShmvecError(f"cannot attach to {name!r}: {problem}")
            with faults.unwrap_start_failure():
                served = self._ask("describe", fresh=fresh)[0] | limits
            if served["shm"] != shm_identity():
                raise ShmvecError(
                    f"the server {name!r} has another {linux.SHM_DIR} than this process; in Docker, give "
                    "both containers the same one with --ipc"
                )
        except BaseException:
            self.close()
            raise
        self.splits: list[range] = served["splits"]
        self.specs = list(map(_build_spec, served["specs"], served["accelerated"]))
        self.restarts = [0] * len(self.splits)
        self.step_timeout = check_seconds("step_timeout", served["step_timeout"])
        self.start_timeout = check_seconds("start_timeout", served["start_timeout"])
        self.max_restarts = int(served["max_restarts"])
        self._pids: list[int | None] = served["pids"]

    def pids(self) -> list[int | None]:
        return list(self._pids)

    def name(self, worker: int) -> str:
        return f"worker {worker}"

    def attach(self, worker: int) -> Wiring:
        reply, (channel, control) = self._ask("attach", worker=worker)
        return Wiring(Channel.adopt(channel), control, reply["semaphores"])

    def listen(self, worker: int) -> None:
        """Its workers' log records go to the server."""

    def dead(self) -> list[int]:
        while self._hear():
            pass
        return self._dead

    def autopsy(self, worker: int, hung: bool) -> tuple[int | None, str]:
        reply, _ = self._ask("autopsy", worker=worker, hung=hung)
        return reply["exitcode"], reply["stack"]

    def restart(self, worker: int, generation: int, reason: str, rebuilds: int) -> bool:
        if sum(self.restarts) - self.restarts[worker] + generation + rebuilds > self.max_restarts:
            self._ask("give_up", worker=worker)
            return False
        self.restarts[worker] = generation
        self._replace([worker], reason)
        log.warning("the server %r has restarted worker %d: %s", self._name, worker, reason)
        return True

    def recycle(self, workers: Sequence[int]) -> None:
        self._replace(workers, None)

    def remove(self, workers: Sequence[int]) -> None:
        raise ShmvecError("only the server can end its workers")

    def close(self, timeout: float | None = None) -> None:
        self._channel.close()

    def _replace(self, workers: Sequence[int], reason: str | None) -> None:
        """Without a `reason` they are healthy, and the server counts no restart."""
        self._pids = self._ask("replace", workers=list(workers), reason=reason)[0]["pids"]

    def _ask(self, request: str, **fields: Any) -> tuple[dict[str, Any], Sequence[Descriptor]]:
        tag = next(self._tags)
        with contextlib.suppress(ChannelClosed):  # Listening will tell.
            self._channel.send(Message(tag, self.codec.dumps((request, fields))))
        # Other tags answer requests that an interrupt cut short.
        while (message := self._hear()) is None or abs(message.tag) != tag:
            if message is None and not wait_readable([self._channel], handshake.GREETING_SECONDS):
                ask_status(self._name)  # Envs may take minutes to load, but only while the server lives.
        reply = self.codec.loads(message.payload)
        if message.tag < 0:
            error, worker_traceback = reply["error"], reply["traceback"]
            error.__cause__ = faults.WorkerTraceback(worker_traceback) if worker_traceback else None
            raise faults.StartFailed(error)
        return reply, message.descriptors

    def _hear(self) -> Message | None:
        try:
            message = self._channel.peek()
        except ChannelClosed:
            raise ShmvecError(_gone(self._name)) from None
        if message is not None:
            if message.tag == DEATHS:
                self._dead = self.codec.loads(message.payload)
            self._channel.advance()
        return message
