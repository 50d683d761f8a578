"""A supervisor's handle on one worker: a process, or a block in the caller's own process."""

import contextlib
import pickle
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shmvec.envs.block import Block, EnvSpec
from shmvec.errors import ShmvecError
from shmvec.ipc.channel import Channel, ChannelClosed, MemoryChannel, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.process import Child
from shmvec.ipc.segment import Segment, fresh_name
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import CopyCodec, ParentCodec
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.factories import Factory, build_block
from shmvec.workers.inline_link import InlineWiring
from shmvec.workers.link import Wiring
from shmvec.workers.protocol import Line
from shmvec.workers.session import Session

_MOST_AT_ONCE = 1000  # Messages. That is more than a line holds, and ends if a worker logs without pause.


class Alias(NamedTuple):
    """What a worker's client calls it and its envs. Each of a server's trainers counts from 0."""

    name: str
    envs: range


class ProcessWorker:
    def __init__(
        self, name: str, envs: range, child: Child, timeout: float, on_notice: Callable[[Message], None]
    ) -> None:
        """`on_notice` gets the messages that the worker may send at any time."""
        self.child = child
        self.specs: list[EnvSpec] | None = None  #: Set once its envs are built.
        self.words: memoryview | None = None  #: The control words of its latest link.
        self.alias = Alias(name, envs)  #: For its next link, and for errors that reach its client.
        self._problems: list[Exception] = []
        self._name, self._envs, self._timeout, self._on_notice = name, envs, timeout, on_notice
        self._building: int | None = None
        self._closing: int | None = None  # A row.
        self._silence = Stopwatch()

    def poll_start(self) -> bool:
        """Whether its envs are built. Raises `StartFailed` if they never will be."""
        while self.specs is None and (message := self._hear()):
            if message.tag == Line.BUILDING:
                self._building = self.alias.envs[int(message.payload)]
            else:
                self.specs, self._building = ParentCodec().loads(message.payload), None
                self.child.note_descendants()  # Should it crash, they could no longer be found.
        return self.specs is not None

    def attach(self, patience: float, while_waiting: Callable[[], None]) -> Wiring:
        """Open a new link, once the worker has left the last one. It is killed if that takes `patience`."""
        control = Segment.create(p.CONTROL_BYTES, "a worker's queue")
        channel, far = Channel.pair()
        with contextlib.closing(far):
            self._send(Line.ATTACH, pickle.dumps(self.alias.envs), [far, control.descriptor])
        self._silence = Stopwatch()
        while not self._hear():
            if self._silence.elapsed() > patience:
                self.child.kill_tree()
            while_waiting()
            wait_readable([self.child.channel], 0.05)
        self.words = memoryview(control.memory).cast("q")
        return Wiring(channel, control.descriptor, [fresh_name(), fresh_name()])

    def listen(self) -> Message | None:
        """Act on its notices. Returns the first message of another kind, which stays next on the line."""
        with contextlib.suppress(ChannelClosed):
            for _ in range(_MOST_AT_ONCE if self.child.channel.fileno() >= 0 else 0):
                message = self.child.channel.peek()
                if message is None or message.tag < Line.LOG:
                    return message
                if message.tag == Line.LOG:  # A handler that raises must not get its record again.
                    self.child.channel.advance()
                self._on_notice(message)
                if message.tag != Line.LOG:
                    self.child.channel.advance()
        return None

    def is_lost(self) -> bool:
        return not self.child.is_alive() or self.child.stays_stopped()

    def autopsy(self, hung: bool) -> tuple[int | None, str]:
        """Its exit code and last stack; -SIGSTOP if it is stopped. A worker that still runs is killed."""
        result: tuple[int | None, str] = -signal.SIGSTOP, ""
        if not self.child.stays_stopped():
            self.child.join(0 if hung else 0.5)  # Its descriptors close a moment before it can be reaped.
            result = self.child.exitcode, self.child.stack()
        self.child.kill_tree()
        self.child.join(0.5)
        return result

    def ask_to_close(self) -> None:
        if self.words is not None:
            self.words[p.DISMISSED] = 1
        if self.child.is_alive():
            self._send(Line.CLOSE, b"")
        self._silence = Stopwatch()

    def poll_close(self, to_begin: float, for_each: float) -> bool:
        """Whether it has ended, or is overdue: it has `to_begin` seconds to leave its order, and `for_each`
        to close an env and to exit."""
        alive = self.child.is_alive()
        while message := self.listen():
            self.child.channel.advance()
            if message.tag == Line.CLOSING:
                self._closing, self._silence = int(message.payload), Stopwatch()
            elif message.tag == Line.FAILED and self.specs is not None:
                self._problems.append(_raised(message))
        return not alive or self._silence.elapsed() > (to_begin if self._closing is None else for_each)

    def note_kill(self, limit: str) -> None:
        """Record that it is about to be killed, and what is lost by that."""
        row, envs = self._closing, self._envs
        if self.specs is None or not self.child.is_alive():
            return
        if row is None:
            running = self.words is not None and self.words[p.STARTED] > self.words[p.FINISHED]
            where = f" in env {envs[self.words[p.RUNNING]]}" if self.words and running and envs else ""
            cause = f"it was still busy{where}"
        elif not envs:
            cause = f"one of its envs took longer than {limit} to close"
        elif row < len(envs):
            cause = f"the close() of env {envs[row]} took longer than {limit}"
        else:
            cause = f"a thread or process of its envs kept it from exiting within {limit}"
        unclosed = envs[row or 0 :]
        lost = f"; {faults.name_envs(unclosed)} did not finish closing" if unclosed else ""
        self._problems.append(WorkerKilled(f"{self._name} was killed because {cause}{lost}"))

    def destroy(self) -> list[Exception]:
        """Kill it and release everything. Returns what its envs' `close` raised, and why it was killed."""
        self.child.destroy()
        self.words, self._on_notice = None, lambda message: None
        problems, self._problems = self._problems, []
        return problems

    def _send(self, tag: Line, payload: bytes, descriptors: Sequence[Descriptor] = ()) -> None:
        with contextlib.suppress(ChannelClosed):  # Listening will tell what became of it.
            self.child.channel.send(Message(tag, payload, descriptors))

    def _hear(self) -> Message | None:
        """Its next message, if there is one. Raises if it has failed, died or been silent too long."""
        who = *self.alias, self._building
        lost = self.is_lost()  # First, so that all which it has said is read below.
        if (message := self.listen()) is not None:
            self.child.channel.advance()
            self._silence = Stopwatch()
            if message.tag != Line.FAILED:
                return message
            error = _raised(message)
        elif lost:
            error = faults.died(*who, *self.autopsy(hung=False))
        elif self._silence.elapsed() > self._timeout:
            error = faults.hung(*who, "start_timeout", self._timeout, self.autopsy(hung=True)[1])
        else:
            return None
        raise faults.StartFailed(faults.advise_on_sharing(error, self.alias.envs, self._building))


class WorkerKilled(ShmvecError):
    """A worker had to be killed as its pool closed. It is never raised, only warned of."""


def _raised(message: Message) -> Exception:
    return faults.raised(ParentCodec().loads(message.payload), ParentCodec())


class InlineWorker:
    def __init__(
        self,
        factories: Sequence[Factory],
        envs: range,
        init: Callable[[int], object] | None,
        accelerate: bool,
    ) -> None:
        self._envs = envs
        begun: list[int] = []
        try:
            if init is not None:
                init(0)
            self._block: Block | None = build_block(
                factories, envs, lambda row: begun.append(envs[row]), accelerate
            )
        except Exception as error:
            for each in getattr(error, "errors", {}).values():
                if not isinstance(each, Exception):
                    raise each from None
            explained = self._explain(error, "construction")
            raise faults.StartFailed(
                faults.advise_on_sharing(explained, envs, max(begun, default=None))
            ) from None
        self.specs = self._block.specs

    def attach(self) -> InlineWiring:
        assert self._block is not None
        near, far = MemoryChannel.pair()
        words = memoryview(bytearray(p.CONTROL_BYTES)).cast("q")
        return InlineWiring(near, words, Session(self._block, self._envs, words, far, CopyCodec()))

    def close(self, progress: Callable[[], None]) -> list[Exception]:
        block, self._block = self._block, None
        try:
            if block is not None:
                block.close(lambda row: progress())
        except Exception as error:
            return [self._explain(error, "close")]
        return []

    def _explain(self, error: Exception, during: str) -> Exception:
        return faults.raised(faults.report(error, self._envs, during, CopyCodec()), CopyCodec())
