"""Answers handshakes in threads, so that a server which is loading envs can still report that."""

import contextlib
import logging
import os
import queue
import select
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, wait_readable
from shmvec.server import handshake
from shmvec.server.handshake import Answer, BadHandshake, Version

_POLL_SECONDS = 0.02
_DYING_SECONDS = 0.5  # A trainer that has just been killed keeps its connection for a moment.

log = logging.getLogger("shmvec")


class Trainer(NamedTuple):
    channel: Channel
    pid: int  #: 0 if it is in another PID namespace.
    program: str
    since: float

    def describe(self) -> dict[str, Any]:
        return {"pid": self.pid or None, "program": self.program, "seconds": time.monotonic() - self.since}

    def has_left(self) -> bool:
        hang_up = select.poll()
        hang_up.register(self.channel, select.POLLHUP)
        return bool(hang_up.poll(0))

    def __str__(self) -> str:
        return f"{self.program} ({f'pid {self.pid}' if self.pid else 'in another container'})"


class Listener:
    """Admits one trainer at a time, and gives the server's status to any process of the same user."""

    def __init__(self, status: Callable[[], dict[str, Any]]) -> None:
        self._status, self._version = status, Version.own()
        self._admitted: queue.SimpleQueue[Trainer] = queue.SimpleQueue()
        self._holder: Trainer | None = None
        self._lock = threading.Lock()  # Over `_holder`, and the closing of its channel.

    @contextlib.contextmanager
    def open(self, listener: socket.socket) -> Iterator[None]:
        shut = threading.Event()
        thread = threading.Thread(target=self._accept, args=(listener, shut), daemon=True)
        thread.start()
        try:
            yield
        finally:
            shut.set()
            listener.shutdown(socket.SHUT_RDWR)  # Wakes the thread.
            thread.join()
            while waiting := self.next_trainer(0):
                self.show_out(waiting)

    def next_trainer(self, timeout: float) -> Trainer | None:
        try:
            return self._admitted.get(timeout=timeout)
        except queue.Empty:
            return None

    def show_out(self, trainer: Trainer) -> None:
        with self._lock:
            if self._holder is trainer:
                self._holder = None
            trainer.channel.close()

    def _accept(self, listener: socket.socket, shut: threading.Event) -> None:
        while wait_readable([listener], None) and not shut.is_set():
            try:
                threading.Thread(target=self._greet, args=listener.accept()[:1], daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, until some callers time out.
                shut.wait(_POLL_SECONDS)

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
                with self._lock:
                    holder = self._present()
                self._answer(connection, status=self._status() | {"trainer": holder and holder.describe()})
            elif problem := handshake.mismatch(self._version, greeting.version):
                self._refuse(connection, problem)
            elif greeting.wish == handshake.ATTACH:
                self._admit(connection, pid, greeting.program)
            else:
                self._refuse(connection, f"it knows the wishes {handshake.WISHES}, not {greeting.wish!r:.40}")

    def _admit(self, connection: socket.socket, pid: int, program: str) -> None:
        deadline = time.monotonic() + _DYING_SECONDS
        while True:
            with self._lock:
                if (holder := self._present()) is None:
                    self._answer(connection)
                    self._holder = Trainer(Channel(connection.dup()), pid, program, time.monotonic())
                    return self._admitted.put(self._holder)
            if time.monotonic() > deadline:
                held = f"{holder} has been attached for {time.monotonic() - holder.since:.0f} s"
                return self._answer(connection, f"{held}, and it takes one trainer at a time", busy=True)
            time.sleep(_POLL_SECONDS)

    def _present(self) -> Trainer | None:
        return None if self._holder is None or self._holder.has_left() else self._holder

    def _refuse(self, connection: socket.socket, why: str) -> None:
        log.warning("refused a connection: %s", why)
        self._answer(connection, why)

    def _answer(
        self, connection: socket.socket, refusal: str = "", *, busy: bool = False, status: Any = None
    ) -> None:
        packet = handshake.pack(Answer(self._version, refusal, busy, status or {}))
        connection.send(packet, socket.MSG_NOSIGNAL)
