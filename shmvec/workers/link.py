"""The client's side of the connection to one worker.

A KeyboardInterrupt can come between any two lines here. So the shared queue is the record of what is in
flight, and every method can be run again from the top.
"""

import contextlib
import json
import logging
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any, NamedTuple

from shmvec.buffers.schema import Schema
from shmvec.ipc.channel import Channel, ChannelClosed, MemoryChannel, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.linux import silence_bell
from shmvec.ipc.segment import Segment
from shmvec.ipc.semaphore import MOST_UNTAKEN, Semaphore, semaphore_file, while_named
from shmvec.ipc.spinner import Spinner
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import Codec
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.protocol import DEPTH, DONE, FINISHED, ISSUED, ISSUED_AT, MAILED, QUEUE
from shmvec.workers.ticket import Request, Ticket

#: The longest that one wait lasts, and so how soon a death is noticed.
SLICE_SECONDS = 0.05
_HELLO_SECONDS = 30.0
_COUNTERS = p.STEPS, p.BUSY_NS, FINISHED

log = logging.getLogger("shmvec")


@dataclass
class Common:
    """What the links of one group share."""

    codec: Codec
    bell: Descriptor  #: A worker rings it after an order with the flag BELL.
    relays: bool  #: Whether workers wake each other.
    spinner: Spinner = field(default_factory=Spinner)
    schemas: dict[int, Schema] = field(default_factory=dict)
    #: By number and worker: replies to tickets that no link holds, until those are waited for.
    replies: dict[int, dict[int, Message | Exception]] = field(default_factory=dict)


class _Silence:
    """The time for which a worker has shown one `sign` of its progress."""

    def __init__(self, sign: Any) -> None:
        self.sign, self._watch = sign, Stopwatch()
        self._mailed, self._read_at, self._counted = -1, 0.0, 0.0

    def seconds(self, mailed: int) -> float:
        """A worker that has sent log records may have waited for the caller to read them, not for its env."""
        now = self._watch.elapsed()
        gap = now - self._read_at if mailed == self._mailed else min(now - self._read_at, 2 * SLICE_SECONDS)
        self._mailed, self._read_at, self._counted = mailed, now, self._counted + gap
        return self._counted


def read_word(words: memoryview, index: int, target: int) -> int:
    """A `Link.spin` that does not wait."""
    return words[index]


class Link:
    """The queue, the waiting and the mail of one worker."""

    # What every step touches lies together, since with many workers each link comes from memory.
    __slots__ = "__dict__", "done", "quiet_at", "room", "spin", "wake", "words"

    def __init__(self, worker: int, common: Common) -> None:
        self.worker, self.codec = worker, common.codec
        self.words = memoryview(bytearray(p.CONTROL_BYTES)).cast("q")
        self.channel: Channel | MemoryChannel = MemoryChannel.pair()[0]  # Until it is connected.
        self.done = 0  #: The number of the last ticket whose results have been taken in.
        self.remembered: dict[Hashable, Request] = {}  #: What its replacement runs first, in this order.
        self.failure: list[faults.Report] | None = None  #: What its envs raised.
        self.hung_up = False
        self.fault: Exception | None = None  #: Why the worker must be replaced.
        self.handover: Request | None = None  #: If it is being recycled, what its replacement runs to go on.
        self.generation = 0  #: How many workers came before this one.
        self.rebuilds = 0  #: How many of its envs this worker has rebuilt, as far as the group has counted.
        self.to_count: dict[int, list[faults.Report]] = {}  #: By number: why it rebuilt the others.
        self.asleep = 0  #: The percentage of a step that its envs sleep, once that is known to be most.
        self.on_mail: Callable[[], None] = lambda: None  #: Called once mail has been read.
        self.wake: Callable[[], None] = lambda: None
        self.wake_file: Descriptor | None = None  #: With this, another worker can wake it.
        self.room = 0  #: Up to this place, orders may go straight into the queue.
        #: While MAILED has this value, a finished ticket leaves nothing to take in. -1 is none.
        self.quiet_at = -1
        #: `spin(words, DONE, number)` gives a ticket a moment to finish, and returns DONE.
        self.spin: Callable[[memoryview, int, int], int] = read_word
        self._common = common
        # Tickets with their places in the queue, while the queue or the channel has no room for them.
        self._backlog: deque[tuple[int, Ticket]] = deque()
        self._requested: dict[int, Ticket] = {}  # By number: the unfinished tickets that have a request.
        self._tokens_taken = self._mail_read = 0
        self._semaphores: list[Semaphore] = []
        self._earlier, self._earlier_rebuilds = [0] * len(_COUNTERS), 0
        self._abandoned = False
        self._silence = _Silence(None)

    def close(self) -> None:
        """Hang up, and wake the worker so that it notices."""
        self.quiet_at = -1
        semaphores, self._semaphores = self._semaphores, []
        self.wake = self.on_mail = lambda: None  # The latter refers to the group, which must not linger.
        self.channel.close()
        if semaphores:
            semaphores[0].post()
        for semaphore in semaphores:
            semaphore.close()
        self.hung_up, self.wake_file = True, None

    # Sending

    def send_setup(self, request: Request) -> None:
        """Queue a call that nobody waits for. It takes no number of its own."""
        ticket = Ticket(self.last_number(), p.CALL | p.REQUEST | p.SETUP, [self.worker])
        ticket.requests = {self.worker: request}
        self.send_later(ticket)

    def send_later(self, ticket: Ticket) -> None:
        """For a ticket that has a request, or that the queue may have no room for."""
        self.room, self.quiet_at = 0, -1
        if ticket.requests is not None and not ticket.order & p.SETUP:
            self._requested[ticket.number] = ticket
        self._backlog.append((self._last_seq() + 1, ticket))
        self.flush()

    def flush(self) -> None:
        """Issue what the queue and the channel have room for."""
        backlog, words = self._backlog, self.words
        while backlog and not self.hung_up:
            seq, ticket = backlog[0]
            if seq > words[ISSUED]:
                if seq - words[FINISHED] >= DEPTH or not self._send_request(seq, ticket):
                    return
                entry = QUEUE + 2 * (seq % DEPTH)
                words[entry], words[entry + 1], words[ISSUED_AT] = (
                    ticket.order,
                    ticket.number,
                    perf_counter_ns(),
                )
                words[ISSUED] = seq
            self.wake()
            backlog.popleft()
        if not backlog:
            # So `take_in` runs at least once for each queue of orders, and tokens cannot pile up.
            self.room, self.quiet_at = words[FINISHED] + DEPTH - 1, -1

    def _send_request(self, seq: int, ticket: Ticket) -> bool:
        if ticket.requests is None:
            return True
        try:
            return self.channel.send(Message(seq, *ticket.requests[self.worker][:2]), block=False)
        except ChannelClosed:
            self.hung_up = True
            return False

    def last_number(self) -> int:
        """That of the last ticket sent."""
        if self._backlog:
            return self._backlog[-1][1].number
        return max(self._entry(self.words[ISSUED])[1], self.done)

    def _last_seq(self) -> int:
        return self._backlog[-1][0] if self._backlog else self.words[ISSUED]

    def _entry(self, seq: int) -> tuple[int, int]:
        """The order and the number at this place in the queue."""
        entry = QUEUE + 2 * (seq % DEPTH)
        return self.words[entry], self.words[entry + 1]

    # Waiting

    def wait(self, number: int) -> bool:
        """Wait one slice at most for a ticket, and take in all that is finished. Returns whether it is."""
        if self.words[DONE] < number:
            self._block(number)
        return self.take_in() >= number

    def take_in(self) -> int:
        """Take the tokens, mail and replies of all that is finished. Returns `done`."""
        words = self.words
        done = words[DONE]
        if self._semaphores and words[FINISHED] - self._tokens_taken > MOST_UNTAKEN:
            self._take_tokens()
        if words[MAILED] != self._mail_read:
            self.read_mail()
        if self._requested or self._backlog:
            self._retire(done)
        if MOST_UNTAKEN and not (self._requested or self._backlog):
            self.quiet_at = self._mail_read
        self.done = done
        return done

    def poll(self) -> bool:
        """Take in what has finished, without waiting. Returns whether there was anything."""
        words = self.words
        if (done := words[DONE]) == self.done:
            return False
        self.done = done if words[MAILED] == self.quiet_at else self.take_in()
        return True

    def _block(self, number: int) -> None:
        self._take_tokens()  # Or they would end the sleep at once.
        if self.words[DONE] < number:
            self._sleep()

    def sleep_for_any(self, links: Sequence["Link"], seconds: float) -> None:
        """Sleep until one of `links`, which are of this one's kind, may have finished a ticket."""
        if wait_readable([self._common.bell], seconds):
            with contextlib.suppress(OSError):  # Another thread has been quicker.
                silence_bell(self._common.bell.fileno())

    def _take_tokens(self) -> None:
        """The worker posts one for each order that it finishes."""
        finished = self.words[FINISHED]
        if self._semaphores:
            self._tokens_taken += self._semaphores[1].take_up_to(finished - self._tokens_taken)
        while self._tokens_taken < finished:
            if not self._sleep():  # An interrupt has lost them, or the worker has died before posting.
                self._tokens_taken = finished

    def _sleep(self) -> bool:
        if self.hung_up or not self._semaphores or not self._semaphores[1].take(SLICE_SECONDS):
            return False
        # A worker also posts when it fails, or has mail that cannot wait.
        self._tokens_taken = min(self._tokens_taken + 1, self.words[FINISHED])
        return True

    def _retire(self, done: int) -> None:
        for number, ticket in list(self._requested.items()):
            if number > done:
                break
            reply = (ticket.replies or {}).get(self.worker)
            if ticket.requests and isinstance(reply, Message) and reply.tag > 0:
                request = ticket.requests[self.worker]
                for key in request.keys:
                    self.remembered.pop(key, None)
                    self.remembered[key] = request
            del self._requested[number]
        self.flush()

    def read_mail(self) -> None:
        mailed = self.words[MAILED]
        try:
            while not self._abandoned and (message := self.channel.peek()):
                if message.tag == p.NOTICE:
                    self._note(*self.codec.loads(message.payload))
                else:
                    self._answer(abs(message.tag), message)
                self.channel.advance()
        except ChannelClosed:
            self.hung_up = True
        self.on_mail()
        self._mail_read = mailed

    def _answer(self, number: int, reply: Message | Exception) -> None:
        if number in self._requested:
            self._requested[number].answer(self.worker, reply)
        else:
            self._common.replies.setdefault(number, {})[self.worker] = reply

    def _note(self, kind: str, *content: Any) -> None:
        if kind == "schema":
            schema = Schema(*content)
            self._common.schemas[schema.id] = schema
        elif kind == "rebuild":
            self.to_count[content[0]] = content[1]
        elif kind == "asleep":
            (self.asleep,) = content
        elif kind == "setup failed":
            error = faults.raised(content[0], self.codec)
            log.error("a replacement worker could not repeat an earlier call: %s", faults.headline(error))
        else:
            (self.failure,) = content

    # Supervising

    def is_busy(self) -> bool:
        return self._last_seq() > self.words[FINISHED]

    def has_news(self) -> bool:
        """Whether it has failed, or has sent something that has not been read."""
        return self.is_busy() and (self.failure is not None or self.words[MAILED] != self._mail_read)

    def wake_again(self) -> None:
        """In case the worker that should have woken this one has died, or an interrupt came first."""
        if self.words[p.STARTED] == self.words[FINISHED] < self.words[ISSUED]:
            self.wake()

    def silence(self) -> float:
        """For how many seconds the worker has been seen to make no progress."""
        words = self.words
        sign = words[p.STARTED], words[p.RUNNING], words[p.BEATS], words[FINISHED], self.channel.traffic
        if sign[3] >= self._last_seq():
            return 0.0  # It has just finished, and idling is no silence.
        if sign != self._silence.sign:
            self._silence = _Silence(sign)
        return self._silence.seconds(words[MAILED])

    def running_row(self) -> int | None:
        """The row of the env that the worker is inside, if it is running an order."""
        return self.words[p.RUNNING] if self.words[p.STARTED] > self.words[FINISHED] else None

    def counters(self) -> list[int]:
        """Env steps, busy nanoseconds and orders, of this worker and those it replaces."""
        return [earlier + self.words[word] for earlier, word in zip(self._earlier, _COUNTERS, strict=True)]

    def restarts(self) -> int:
        return self.generation + self._earlier_rebuilds + self.rebuilds

    # Replacing

    def freeze(self) -> None:
        """Count nothing that the worker finishes from now on: asking for its stack may cut a sleep short."""
        self.words = memoryview(bytearray(self.words)).cast("q")

    def abandon(self) -> None:
        """Close after a fault. What is `unfinished` afterwards is for the replacement to run."""
        if not self._abandoned:
            self.freeze()
            words = self.words
            words[DONE] = max(words[DONE], self._entry(words[FINISHED])[1])  # It may have died in between.
            self._tokens_taken = words[FINISHED]
            self.take_in()
            self._abandoned = True
        self.close()

    def unfinished(self) -> list[Ticket]:
        """From the queue, and then from the backlog. Setup calls are left out."""
        words = self.words
        queued = [self._entry(seq) for seq in range(words[FINISHED] + 1, words[ISSUED] + 1)]
        tickets = [
            self._requested.get(n) or Ticket(n, order, ()) for order, n in queued if not order & p.SETUP
        ]
        tickets += [each for seq, each in self._backlog if seq > words[ISSUED] and not each.order & p.SETUP]
        return [ticket for ticket in tickets if ticket.number > self.done]

    def was_running(self, ticket: Ticket) -> bool:
        order, number = self._entry(self.words[p.STARTED])
        return self.running_row() is not None and number == ticket.number and not order & p.SETUP

    def fail(self, tickets: Iterable[Ticket], error: Exception) -> None:
        """End the oldest unfinished tickets of a link that has been abandoned."""
        for ticket in tickets:
            ticket.answer(self.worker, faults.duplicate(error))
            self.words[DONE] = self.done = ticket.number
            self._requested.pop(ticket.number, None)
        if not self.unfinished():
            self._backlog.clear()
            self._tokens_taken = self.words[p.STARTED] = self.words[ISSUED] = self.words[FINISHED]

    def drop_tickets(self) -> None:
        self._backlog.clear()
        self._requested.clear()

    def take_over(self, old: "Link", setup: Sequence[Request]) -> None:
        """Begin where an abandoned link ended: set the worker up, and send it what is unfinished."""
        self.words[DONE] = self.done = old.done
        self.remembered = dict(old.remembered)
        self._earlier, self._earlier_rebuilds = old.counters(), old.restarts() - old.generation
        for request in *{id(each): each for each in old.remembered.values()}.values(), *setup:
            self.send_setup(request)
        for ticket in old.unfinished():
            for replies in ticket.replies, self._common.replies.get(ticket.number):
                (replies or {}).pop(self.worker, None)  # The worker sent it, and then failed.
            self.send_later(ticket)


class Wiring(NamedTuple):
    """What a client needs to link to a worker process. All of it is new for each link."""

    channel: Channel
    control: Descriptor
    semaphores: Sequence[str]  #: Two names, chosen here so that a server can clear up after a killed client.

    def link(self, worker: int, common: Common) -> Link:
        return _ProcessLink(worker, common, self)


class _ProcessLink(Link):
    def __init__(self, worker: int, common: Common, wiring: Wiring) -> None:
        """Give the worker fresh semaphores. Their names exist only until it has opened them."""
        super().__init__(worker, common)
        self.channel, self.spin = wiring.channel, common.spinner.until
        self.words = memoryview(Segment(wiring.control).memory).cast("q")
        while_named(wiring.semaphores, lambda: self._greet(wiring.channel, wiring.semaphores))

    def _greet(self, channel: Channel, names: Sequence[str]) -> None:
        try:
            self._semaphores = [Semaphore(name, create=True) for name in names]
            self.wake = self._semaphores[0].post
            if self._common.relays:
                self.wake_file = semaphore_file(names[0])
            channel.send(Message(p.NOTICE, json.dumps(names).encode(), [self._common.bell]))
            waited = Stopwatch()
            while not wait_readable([channel], SLICE_SECONDS):
                if waited.elapsed() > _HELLO_SECONDS:
                    raise ChannelClosed
            channel.receive()
        except ChannelClosed:
            self.hung_up = True
        except BaseException:
            channel.hang_up()  # First, so that a worker which misses the names can tell why.
            raise
