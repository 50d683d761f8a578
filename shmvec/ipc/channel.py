"""The control channel: tagged messages, with descriptors, between two processes."""

import contextlib
import errno
import math
import os
import select
import socket
import struct
from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor, keep_from_forks
from shmvec.ipc.holder import later

_HEADER = struct.Struct("=qBB")  # The tag, the number of descriptors, and these flags:
_LARGE = 1  # The last descriptor holds the payload.
_BUNDLED = 2  # The last of the others is the payload's bundle.
_INLINE_BYTES = 32 << 10
_MOST_DESCRIPTORS = 250  # In one packet. The kernel takes 253.


class ChannelClosed(Exception):
    """The other end has gone."""


class Message(NamedTuple):
    tag: int
    payload: Any
    descriptors: Sequence[Descriptor] = ()


class Bundled(bytes):
    """A payload that refers to open files. They go along wherever it is sent."""

    bundle: Descriptor  #: From `bundle`.
    owners: Sequence[Any] = ()  #: Objects that must live for as long as the payload may be loaded.


def wait_readable(sources: Iterable[Any], timeout: float | None) -> list[int]:
    """Wait until one of `sources`, objects with a `fileno`, can be read. Returns those descriptors."""
    poll = select.poll()
    for source in sources:
        poll.register(source, select.POLLIN)
    return [fd for fd, _ in poll.poll(None if timeout is None else math.ceil(1000 * max(timeout, 0)))]


class Channel:
    """One end of a connection. A message is a single packet, so neither an interrupt nor a death
    can leave half of one behind; a large payload goes through shared memory instead."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(True)  # Whatever socket.setdefaulttimeout says.
        self._socket = end
        self.traffic = 0  #: Bytes sent and received.
        keep_from_forks(end)

    @classmethod
    def adopt(cls, descriptor: Descriptor) -> "Channel":
        return cls(linux.as_socket(descriptor))

    @classmethod
    def pair(cls) -> tuple["Channel", Descriptor]:
        """A channel, and the descriptor that the other side adopts."""
        near, far = linux.socket_pair()
        with far:
            return cls(near), Descriptor.open(os.dup, far.fileno())

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def hang_up(self) -> None:
        """Close it so that the other end knows at once, even if another process has a copy of this one."""
        with self._socket, contextlib.suppress(OSError):  # It is closed already.
            self._socket.shutdown(socket.SHUT_RDWR)

    def send(self, message: Message, *, block: bool = True) -> bool:
        """Send a message whose payload is bytes. Returns False if that would block and may not."""
        tag, payload, descriptors = message
        large, bundled = len(payload) > _INLINE_BYTES, type(payload) is Bundled
        if bundled:
            descriptors = [*descriptors, payload.bundle]
        if large:
            descriptors = [*descriptors, _spill(payload)]
        flags = large * _LARGE | bundled * _BUNDLED
        packet = [_HEADER.pack(tag, len(descriptors), flags), b"" if large else payload]
        fds = array("i", [descriptor.fileno() for descriptor in descriptors])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] if fds else []
        try:
            self._socket.sendmsg(packet, rights, socket.MSG_NOSIGNAL | (0 if block else socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False
        except ConnectionError:
            raise ChannelClosed from None
        self.traffic += _HEADER.size + len(payload)
        return True

    def peek(self, *, block: bool = False) -> Message | None:
        """The next message, which stays next until `advance`: an interrupt in between loses nothing."""
        flags = socket.MSG_PEEK | (0 if block else socket.MSG_DONTWAIT)
        try:
            packet = self._socket.recv(_HEADER.size + _INLINE_BYTES, flags)
        except BlockingIOError:
            return None
        except ConnectionResetError:  # Reported once, ahead of what the other end had still sent.
            return self.peek(block=block)
        if not packet:
            raise ChannelClosed
        tag, count, kind = _HEADER.unpack_from(packet)
        descriptors = self._peek_descriptors(count) if count else []
        payload = _unspill(descriptors.pop()) if kind & _LARGE else packet[_HEADER.size :]
        if kind & _BUNDLED:
            payload = Bundled(payload)
            payload.bundle = descriptors.pop()
        self.traffic += _HEADER.size + len(payload)
        return Message(tag, payload, descriptors)

    def _peek_descriptors(self, count: int) -> list[Descriptor]:
        flags = socket.MSG_PEEK | socket.MSG_CMSG_CLOEXEC
        received = later(self._socket.recvmsg, 1, socket.CMSG_LEN(4 * count), flags)
        rights = map(itemgetter(2), chain.from_iterable(map(itemgetter(1), received)))
        try:
            descriptors = Descriptor.collect(chain.from_iterable(map(array, "i", rights)), count)
        except ConnectionResetError:
            return self._peek_descriptors(count)
        if len(descriptors) < count:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return descriptors

    def advance(self) -> None:
        try:
            self._socket.recv(1)
        except ConnectionResetError:
            self._socket.recv(1)

    def receive(self) -> Message:
        """Wait for the next message and take it."""
        message = self.peek(block=True)
        assert message is not None
        self.advance()
        return message


def bundle(files: Sequence[Any]) -> Descriptor:
    """One descriptor that keeps any number of files open: a socket with a message that holds them."""
    if len(files) > _MOST_DESCRIPTORS:
        files = [*files[:_MOST_DESCRIPTORS], bundle(files[_MOST_DESCRIPTORS:])]
    channel, far = Channel.pair()
    with contextlib.closing(channel):
        channel.send(Message(0, b"", files))
    return far


def unbundle(bundled: Descriptor) -> list[Descriptor]:
    """New descriptors for the files in a bundle, which stays as it is."""
    with contextlib.closing(Channel.adopt(Descriptor.open(os.dup, bundled.fileno()))) as channel:
        message = channel.peek()
    assert message is not None
    files = list(message.descriptors)
    return files[:-1] + unbundle(files[-1]) if len(files) > _MOST_DESCRIPTORS else files


def _spill(payload: bytes) -> Descriptor:
    descriptor = linux.anonymous_file()
    with open(descriptor.fileno(), "wb", closefd=False) as file:
        file.write(payload)
    return descriptor


def _unspill(descriptor: Descriptor) -> bytes:
    with open(descriptor.fileno(), "rb", buffering=0, closefd=False) as file:
        file.seek(0)
        return file.readall()


class MemoryChannel:
    """One end of a channel within one process. Payloads may be any object."""

    traffic = 0

    def __init__(self, inbox: deque[Message], outbox: deque[Message]) -> None:
        self._inbox, self._outbox = inbox, outbox

    @classmethod
    def pair(cls) -> tuple["MemoryChannel", "MemoryChannel"]:
        there: deque[Message] = deque()
        back: deque[Message] = deque()
        return cls(back, there), cls(there, back)

    def close(self) -> None:
        self._inbox.clear()

    def send(self, message: Message, *, block: bool = True) -> bool:
        self._outbox.append(message)
        return True

    def send_first(self, message: Message) -> None:
        """Send it ahead of those that have not been received."""
        self._outbox.appendleft(message)

    def peek(self) -> Message | None:
        return self._inbox[0] if self._inbox else None

    def advance(self) -> None:
        self._inbox.popleft()

    def receive(self) -> Message:
        return self._inbox.popleft()
