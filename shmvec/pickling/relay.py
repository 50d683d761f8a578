"""Locks of multiprocessing's "fork" context, for a worker that has not inherited them.

Their semaphores have no name, so no other process can open one. Instead a thread of the trainer's acts on
the semaphore for each thread of a worker that uses it. The threads end when the workers let go of the lock.
"""

import contextlib
import math
import pickle
import threading
import time
from typing import Any

from shmvec.ipc.channel import Channel, ChannelClosed, Message
from shmvec.ipc.descriptors import Descriptor

_SLICE_SECONDS = 0.1  # So that no thread waits on for a worker that has gone.


def start_relay(semaphore: Any) -> Descriptor:
    """The descriptor for a `RelayedSemaphore`. Any number of workers may get it."""
    channel, far = Channel.pair()
    _in_thread(_accept, channel, semaphore)
    return far


def _in_thread(*call: Any) -> None:
    threading.Thread(target=call[0], args=call[1:], name="shmvec lock relay", daemon=True).start()


def _accept(channel: Channel, semaphore: Any) -> None:
    with contextlib.closing(channel), contextlib.suppress(ChannelClosed):
        while True:
            _in_thread(_answer, Channel.adopt(*channel.receive().descriptors), semaphore)


def _answer(channel: Channel, semaphore: Any) -> None:
    with contextlib.closing(channel), contextlib.suppress(ChannelClosed):
        while True:
            method, arguments = pickle.loads(channel.receive().payload)
            try:
                result = getattr(semaphore, method)(*arguments)
            except Exception as error:
                result = error
            try:
                channel.send(Message(0, pickle.dumps(result)))
            except ChannelClosed:
                if method == "acquire" and result is True:
                    semaphore.release()
                raise


class RelayedSemaphore:
    """Stands in for `_multiprocessing.SemLock`."""

    name = None

    def __init__(self, relay: Descriptor, maxvalue: int) -> None:
        self.maxvalue = maxvalue
        self._local = threading.local()
        self._channel = Channel.adopt(relay)

    def acquire(self, block: bool = True, timeout: float | None = None) -> bool:
        deadline = time.monotonic() + (0 if not block else math.inf if timeout is None else timeout)
        while not self._ask("acquire", block, min(deadline - time.monotonic(), _SLICE_SECONDS)):
            if time.monotonic() >= deadline:
                return False
        return True

    __enter__ = acquire

    def __exit__(self, *error: object) -> None:
        self._ask("release")

    def __getattr__(self, method: str) -> Any:
        if method not in ("release", "_count", "_is_mine", "_is_zero", "_get_value"):
            raise AttributeError(method)
        return lambda: self._ask(method)

    def _ask(self, method: str, *arguments: Any) -> Any:
        if not hasattr(self._local, "channel"):
            self._local.channel, far = Channel.pair()
            self._channel.send(Message(0, b"", [far]))
        self._local.channel.send(Message(0, pickle.dumps((method, arguments))))
        if isinstance(result := pickle.loads(self._local.channel.receive().payload), Exception):
            raise result
        return result
