"""Gives each connection a thread, so that no caller waits for another, nor a status for envs that load."""

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import Any

from shmvec.errors import UsageError
from shmvec.ipc import linux
from shmvec.ipc.channel import wait_readable
from shmvec.server import handshake
from shmvec.server.handshake import Answer, BadHandshake, Version
from shmvec.server.leases import Leases, ServerBusy, Trainer

_RETRY_SECONDS = 0.02

log = logging.getLogger("shmvec")


class Listener:
    """Admits the trainers that can get a lease, and gives the status to any process of the same user.

    A caller whose greeting is malformed, too long or late is dropped, and the server carries on.
    """

    def __init__(
        self, leases: Leases, status: Callable[[], dict[str, Any]], attend: Callable[[Trainer], None]
    ) -> None:
        """`attend(trainer)` runs in that trainer's thread, and the lease ends when it returns."""
        self._leases, self._status, self._attend = leases, status, attend
        self._version = Version.own()

    @contextlib.contextmanager
    def open(self, listener: socket.socket) -> Iterator[None]:
        """At the end it hangs up on all trainers, and waits for their threads."""
        shut = threading.Event()
        thread = threading.Thread(target=self._accept, args=(listener, shut), daemon=True)
        thread.start()
        try:
            yield
        finally:
            shut.set()
            listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
            thread.join()
            self._leases.close()

    def _accept(self, listener: socket.socket, shut: threading.Event) -> None:
        while wait_readable([listener], None) and not shut.is_set():
            try:
                threading.Thread(target=self._greet, args=listener.accept()[:1], daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, until some callers time out.
                shut.wait(_RETRY_SECONDS)

    def _greet(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):  # The caller has gone, or says nothing.
            connection.settimeout(handshake.GREETING_SECONDS)
            pid, uid = linux.peer_of(connection)
            if uid != os.geteuid():
                return self._refuse(connection, f"it belongs to user {os.geteuid()}, and you are {uid}")
            if not (packet := connection.recv(handshake.MOST_GREETING_BYTES + 1)):
                return
            try:
                greeting = handshake.parse_greeting(packet)
            except BadHandshake as error:
                return self._refuse(connection, f"the greeting is malformed: {error}")
            if greeting.wish == handshake.STATUS:
                self._answer(connection, status=self._status() | self._leases.describe())
            elif problem := handshake.mismatch(self._version, greeting.version):
                self._refuse(connection, problem)
            elif greeting.wish == handshake.ATTACH:
                self._admit(Trainer(connection, pid, greeting.program), greeting.num_envs)
            else:
                self._refuse(connection, f"it knows the wishes {handshake.WISHES}, not {greeting.wish!r:.40}")

    def _admit(self, trainer: Trainer, num_envs: int | None) -> None:
        try:
            with self._leases.granted(trainer, num_envs):
                self._answer(trainer.connection)
                self._attend(trainer)
        except ServerBusy as error:
            self._answer(trainer.connection, str(error), busy=True)
        except UsageError as error:
            self._answer(trainer.connection, str(error), status={"bad_field": "num_envs"})

    def _refuse(self, connection: socket.socket, why: str) -> None:
        log.warning("refused a connection: %s", why)
        self._answer(connection, why)

    def _answer(
        self, connection: socket.socket, refusal: str = "", *, busy: bool = False, status: Any = None
    ) -> None:
        packet = handshake.pack(Answer(self._version, refusal, busy, status or {}))
        connection.send(packet, socket.MSG_NOSIGNAL)
