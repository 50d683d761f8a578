"""A worker's end of the line to its supervisor."""

import contextlib
import pickle
from collections.abc import Callable, Sequence
from typing import Any

from shmvec.ipc.channel import Channel, ChannelClosed, Message
from shmvec.ipc.descriptors import Descriptor
from shmvec.pickling import script
from shmvec.pickling.sharing import enclosed_in
from shmvec.workers.protocol import MAILED, Line


class WorkerLine:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        #: While it has a client: the link's words, and how to wake that client.
        self.client: tuple[memoryview, Callable[[], None]] | None = None

    def tell(self, tag: Line, payload: bytes, descriptors: Sequence[Descriptor] = ()) -> bool:
        """Send a message, from any thread. Returns False if nobody can hear it.

        It counts as mail, so the client has the supervisor read it before the order in hand is done.
        """
        message, client = Message(tag, payload, descriptors), self.client
        try:
            if not self.channel.send(message, block=False):
                self._wake()
                self.channel.send(message)
        except (ChannelClosed, OSError):
            return False
        if client is not None:
            client[0][MAILED] += 1
        return True

    def log(self, record: bytes) -> bool:
        return self.tell(Line.LOG, record)

    def fetch(self, name: str) -> Any:
        """A class or function of the trainer's script."""
        answer, far = Channel.pair()
        with contextlib.closing(answer):
            with contextlib.closing(far):
                self.tell(Line.FETCH, name.encode(), [far])
            self._wake()
            found, payload, _ = answer.receive()
        if not found:
            raise AttributeError(f"the script's {name} cannot be sent to a worker: {payload.decode()}")
        with script.loading(into_main=True), enclosed_in(payload):
            return pickle.loads(payload)

    def _wake(self) -> None:
        """Or a client that is asleep would listen only when its 50 ms are over."""
        if (client := self.client) is not None:
            with contextlib.suppress(Exception):  # The link has just been closed, and its semaphore with it.
                client[1]()
