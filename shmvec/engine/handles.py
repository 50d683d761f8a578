"""A supervisor's handle on one worker: a process, or a block in the caller's own process."""

import contextlib
import math
import pickle
import time
from collections.abc import Sequence
from typing import NamedTuple

from shmvec.engine import faults
from shmvec.engine import protocol as p
from shmvec.engine.factories import Factory, build_block
from shmvec.engine.protocol import Line
from shmvec.engine.session import Session
from shmvec.engine.worker import Launch
from shmvec.envs.block import Block, EnvSpec
from shmvec.ipc.channel import Channel, ChannelClosed, MemoryChannel, Message, wait_readable
from shmvec.ipc.codec import CopyCodec, ParentCodec
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.process import Child
from shmvec.ipc.segment import Segment, fresh_name


class Wiring(NamedTuple):
    """What a client needs to link to a worker process. All of it is new for each link."""

    channel: Channel
    control: Descriptor
    semaphores: Sequence[str]  #: Two names, chosen here so that a server can clear up after a killed client.


class InlineWiring(NamedTuple):
    channel: MemoryChannel
    words: memoryview
    session: Session


class ProcessWorker:
    def __init__(self, index: int, launch: Launch, child: Child, timeout: float) -> None:
        self.child = child
        self.specs: list[EnvSpec] | None = None  #: Set once its envs are built.
        self.words: memoryview | None = None  #: The control words of its latest link.
        self._index, self._envs, self._timeout = index, launch.envs, timeout
        self._building: int | None = None
        self._heard_at = time.monotonic()
        self._send(Line.LAUNCH, pickle.dumps(launch))

    def poll_start(self) -> bool:
        """Whether its envs are built. Raises `StartFailed` if they never will be."""
        while self.specs is None and (message := self._hear()):
            if message.tag == Line.BUILDING:
                self._building = self._envs[int(message.payload)]
            else:
                self.specs, self._building = ParentCodec().loads(message.payload), None
                self.child.note_descendants()  # Should it crash, they could no longer be found.
        return self.specs is not None

    def attach(self, patience: float = math.inf) -> Wiring:
        """Open a new link, once the worker has left the last one. It is killed if that takes `patience`."""
        control = Segment.create(p.CONTROL_BYTES, "a job queue")
        channel, far = Channel.pair()
        with contextlib.closing(far):
            self._send(Line.ATTACH, b"", [far, control.descriptor])
        self._heard_at = time.monotonic()
        while not self._hear():
            if time.monotonic() - self._heard_at > patience:
                self.child.kill_tree()
            wait_readable([self.child.channel], 0.05)
        self.words = memoryview(control.memory).cast("q")
        return Wiring(channel, control.descriptor, [fresh_name(), fresh_name()])

    def autopsy(self, hung: bool) -> tuple[int | None, str]:
        """Its exit code and last stack. A worker that still runs is killed."""
        if not hung:
            self.child.join(0.5)  # Its descriptors close a moment before it can be reaped.
        result = self.child.exitcode, self.child.stack()
        self.child.kill_tree()
        return result

    def ask_to_close(self) -> None:
        if self.words is not None:
            self.words[p.DISMISSED] = 1
        if self.child.is_alive():
            self._send(Line.CLOSE, b"")

    def close_errors(self) -> list[Exception]:
        """What its envs' `close` has raised so far."""
        errors = []
        with contextlib.suppress(ChannelClosed, OSError):
            while message := self.child.channel.peek():
                self.child.channel.advance()
                if message.tag == Line.FAILED and self.specs is not None:
                    errors.append(_raised(message))
        return errors

    def _send(self, tag: Line, payload: bytes, descriptors: Sequence[Descriptor] = ()) -> None:
        with contextlib.suppress(ChannelClosed):  # Listening will tell what became of it.
            self.child.channel.send(Message(tag, payload, descriptors))

    def _hear(self) -> Message | None:
        """Its next message, if there is one. Raises if it has failed, died or been silent too long."""
        who = self._index, self._envs, self._building
        alive = self.child.is_alive()
        try:
            message = self.child.channel.peek()
        except ChannelClosed:
            message, alive = None, False
        if message is not None:
            self.child.channel.advance()
            self._heard_at = time.monotonic()
            if message.tag == Line.FAILED:
                raise faults.StartFailed(_raised(message))
        elif not alive:
            raise faults.StartFailed(faults.died(*who, *self.autopsy(hung=False)))
        elif time.monotonic() - self._heard_at > self._timeout:
            stack = self.autopsy(hung=True)[1]
            raise faults.StartFailed(faults.hung(*who, "start_timeout", self._timeout, stack))
        return message


def _raised(message: Message) -> Exception:
    return faults.raised(ParentCodec().loads(message.payload), ParentCodec())


class InlineWorker:
    def __init__(self, factories: Sequence[Factory], envs: range) -> None:
        self._envs = envs
        try:
            self._block: Block | None = build_block(factories, envs, lambda _: None)
        except Exception as error:
            for each in getattr(error, "errors", {}).values():
                if not isinstance(each, Exception):
                    raise each from None
            raise faults.StartFailed(self._explain(error, "construction")) from None
        self.specs = self._block.specs

    def attach(self) -> InlineWiring:
        assert self._block is not None
        near, far = MemoryChannel.pair()
        words = memoryview(bytearray(p.CONTROL_BYTES)).cast("q")
        return InlineWiring(near, words, Session(self._block, self._envs, words, far, CopyCodec()))

    def close(self) -> list[Exception]:
        block, self._block = self._block, None
        try:
            if block is not None:
                block.close()
        except Exception as error:
            return [self._explain(error, "close")]
        return []

    def _explain(self, error: Exception, during: str) -> Exception:
        return faults.raised(faults.report(error, self._envs, during, CopyCodec()), CopyCodec())
