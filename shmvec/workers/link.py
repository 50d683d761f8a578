"""The client's side of the connection to one worker.

A KeyboardInterrupt can land between any two lines here. So the truth is kept in the control words and
in `jobs`, and every method can be run again from the top.
"""

import contextlib
import json
import logging
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from shmvec.buffers.schema import Schema
from shmvec.errors import ShmvecError
from shmvec.ipc.channel import Channel, ChannelClosed, MemoryChannel, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment
from shmvec.ipc.semaphore import Semaphore, while_named
from shmvec.ipc.spinner import Spinner
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.pickling.codec import Codec, CopyCodec
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.handles import InlineWiring, Wiring

#: The longest that one wait lasts, and so how soon a death or a signal is noticed.
SLICE_SECONDS = 0.05
_HELLO_SECONDS = 30.0
_COUNTERS = p.STEPS, p.BUSY_NS, p.FINISHED

log = logging.getLogger("shmvec")


class Request(NamedTuple):
    payload: Any
    descriptors: Sequence[Descriptor] = ()


class Job:
    """One order for one worker."""

    seq = 0  #: Its number on its link; 0 until it is queued.
    done = False
    ticket = 0
    request: Request | None = None
    reply: Message | None = None
    error: Exception | None = None  #: Why it is done without having run to its end.
    retry = True  #: Whether a replacement worker runs it again, should its worker fail in it.
    keys: Sequence[Hashable] = ()  #: Once it succeeds, replacements run it too, until these are reused.
    replay = False  #: It sets up a replacement, and nobody waits for it.

    def __init__(self, worker: int, order: int) -> None:
        self.worker, self.order = worker, order


class Link:
    """The queue, the waiting and the mail of a worker process."""

    channel: Channel | MemoryChannel

    def __init__(self, codec: Codec, schemas: dict[int, Schema], remembered: dict[Hashable, Request]) -> None:
        self.codec = codec
        self.jobs: deque[Job] = deque()  #: Queued and not yet reaped, oldest first.
        self.failure: list[faults.Report] | None = None  #: What its envs raised.
        self.hung_up = False
        self.fault: Exception | None = None  #: Why the worker must be replaced.
        self.generation = 0  #: How many workers came before this one.
        self.earlier = [0] * len(_COUNTERS)  #: What those counted.
        self.earlier_rebuilds = 0
        self.rebuilds = 0  #: How many of its envs this worker has rebuilt, as far as the client has counted.
        self.to_count: dict[int, list[faults.Report]] = {}  #: By number: why it rebuilt the others.
        self.on_mail: Callable[[], None] = lambda: None  #: Called once mail has been read.
        self._abandoned = False
        self.words = memoryview(bytearray(p.CONTROL_BYTES)).cast("q")
        self._schemas, self._remembered = schemas, remembered
        self._mail_read = 0
        self._semaphores: list[Semaphore] = []
        self.wake: Callable[[], None] = lambda: None
        self._token_missed = False
        self._last_sign: tuple[Any, Stopwatch] = (None, Stopwatch())

    def connect(self, wiring: Wiring, bell: Descriptor, spinner: Spinner) -> None:
        """Give the worker fresh semaphores. Their names exist only until it has opened them."""
        self.channel = wiring.channel
        self._spinner = spinner
        self.words = memoryview(Segment(wiring.control).memory).cast("q")
        while_named(wiring.semaphores, lambda: self._greet(wiring.channel, wiring.semaphores, bell))

    def _greet(self, channel: Channel, names: Sequence[str], bell: Descriptor) -> None:
        try:
            self._semaphores = [Semaphore(name, create=True) for name in names]
            go, self._done = self._semaphores
            self.wake, self.take_token, self.return_token = go.post, self._done.acquire, self._done.post
            channel.send(Message(p.NOTICE, json.dumps(names).encode(), [bell]))
            waited = Stopwatch()
            while not wait_readable([channel], SLICE_SECONDS):
                if waited.elapsed() > _HELLO_SECONDS:
                    raise ChannelClosed
            channel.receive()
        except ChannelClosed:
            self.hung_up = True
        except BaseException:
            channel.close()  # First, so that a worker which misses the names can tell why.
            raise

    def close(self) -> None:
        """Hang up, and wake the worker so that it notices."""
        semaphores, self._semaphores = self._semaphores, []
        with contextlib.suppress(AttributeError):  # It never connected.
            self.channel.close()
        if semaphores:
            semaphores[0].post()
        for semaphore in semaphores:
            semaphore.close()
        self.hung_up, self.on_mail = True, lambda: None  # It refers to the client, which must not linger.

    def disbelieve(self) -> None:
        """Count nothing that the worker finishes from now on: asking for its stack may cut a sleep short."""
        self.words = memoryview(bytearray(self.words)).cast("q")

    def abandon(self) -> None:
        """Close after a fault. What is not done in `jobs` afterwards is for the replacement to run."""
        if not self._abandoned:
            while self.has_finished_job():
                self._retire()
            for job in self.jobs:
                if job.replay or (not job.retry and job.seq <= self.words[p.STARTED]):
                    job.error, job.done = self.fault, True
            self._abandoned = True
        self.close()

    def counters(self) -> list[int]:
        """Env steps, busy nanoseconds and jobs, of this worker and those it replaces."""
        return [earlier + self.words[word] for earlier, word in zip(self.earlier, _COUNTERS, strict=True)]

    def restarts(self) -> int:
        return self.generation + self.earlier_rebuilds + self.rebuilds

    def add(self, job: Job) -> None:
        jobs, words = self.jobs, self.words
        if jobs or job.request is not None or self._token_missed:
            if self._token_missed and not jobs:
                # On a weakly ordered CPU, a token from an old job would be no fence for this one's data.
                while self._done.take():
                    pass
                self._token_missed = False
            job.seq = (jobs[-1].seq if jobs else words[p.FINISHED]) + 1
            jobs.append(job)
            self.flush()
        else:
            job.seq = words[p.ISSUED] + 1
            jobs.append(job)
            self._issue(job)

    def _issue(self, job: Job) -> None:
        words, entry = self.words, p.QUEUE + 2 * (job.seq % p.DEPTH)
        words[entry] = job.order
        words[entry + 1] = job.ticket
        words[p.ISSUED_AT] = time.perf_counter_ns()
        words[p.ISSUED] = job.seq
        self.wake()

    def flush(self) -> None:
        """Issue the jobs that the queue and the channel have room for."""
        jobs, words = self.jobs, self.words
        seq = words[p.ISSUED]
        while jobs and seq < jobs[-1].seq and seq - words[p.FINISHED] < p.DEPTH:
            seq += 1
            job = jobs[seq - jobs[0].seq]
            if job.request is not None and not self._send(Message(seq, *job.request)):
                return
            self._issue(job)

    def is_idle(self) -> bool:
        """Whether a worker process awaits its next job, with no token and no mail outstanding."""
        settled = not (self.jobs or self._token_missed) and self.words[p.MAILED] == self._mail_read
        return settled and bool(self._semaphores)

    def has_finished_job(self) -> bool:
        return bool(self.jobs) and self.words[p.FINISHED] >= self.jobs[0].seq

    def unfinished(self) -> list[Job]:
        finished = self.words[p.FINISHED]
        return [job for job in self.jobs if job.seq > finished]

    def reap(self) -> bool:
        """Wait one slice at most for the oldest job. Returns whether it is done."""
        words, seq = self.words, self.jobs[0].seq
        seen = self._spinner.until(words, p.FINISHED, seq)
        if not (seen and self._done.take()):
            if self._done.take(SLICE_SECONDS):
                seen = words[p.FINISHED] >= seq
            elif seen:
                self._token_missed = True
            if not seen:
                return False
        self._retire()
        return True

    def _retire(self) -> None:
        jobs, words = self.jobs, self.words
        job = jobs[0]
        if words[p.MAILED] != self._mail_read:
            self.read_mail()
        if job.reply is not None and job.request is not None:
            if job.reply.tag > 0:
                for key in job.keys:  # The dict's order is the order of replay.
                    self._remembered.pop(key, None)
                    self._remembered[key] = job.request
            elif job.replay:
                error = faults.raised(self.codec.loads(job.reply.payload), self.codec)
                log.error("a replacement worker could not repeat an earlier call: %s", faults.headline(error))
        job.done = True
        jobs.popleft()
        if jobs:
            self.flush()

    def read_mail(self) -> None:
        mailed = self.words[p.MAILED]
        try:
            while message := self.channel.peek():
                if message.tag != p.NOTICE:
                    self.jobs[abs(message.tag) - self.jobs[0].seq].reply = message
                elif (notice := self.codec.loads(message.payload))[0] == "schema":
                    schema = Schema(notice[1])
                    self._schemas[schema.id] = schema
                elif notice[0] == "rebuild":
                    self.to_count[notice[1]] = notice[2]
                else:
                    self.failure = notice[1]
                self.channel.advance()
        except ChannelClosed:
            self.hung_up = True
        self.on_mail()
        self._mail_read = mailed

    def silence(self) -> float:
        """For how many seconds the worker has been seen to make no progress."""
        words = self.words
        sign = words[p.STARTED], words[p.RUNNING], words[p.BEATS], words[p.FINISHED], self.channel.traffic
        if sign[3] >= self.jobs[-1].seq:
            return 0.0  # It has just finished, and idling is no silence.
        if sign != self._last_sign[0]:
            self._last_sign = sign, Stopwatch()
        return self._last_sign[1].elapsed()

    def running_row(self) -> int | None:
        """The row of the env that the worker is inside, if it is in a job."""
        return self.words[p.RUNNING] if self.words[p.STARTED] > self.words[p.FINISHED] else None

    def _send(self, message: Message) -> bool:
        try:
            return self.channel.send(message, block=False)
        except ChannelClosed:
            self.hung_up = True
            return False


class InlineLink(Link):
    """A link to a block in this process. Its jobs run when the caller waits for them."""

    def __init__(
        self, wiring: InlineWiring, schemas: dict[int, Schema], remembered: dict[Any, Request]
    ) -> None:
        super().__init__(CopyCodec(for_requests=True), schemas, remembered)
        self.channel, self.words, self.session = wiring
        self.take_token, self.return_token = lambda timeout: None, lambda: None

    def close(self) -> None:
        super().close()
        self.session.close()

    def is_idle(self) -> bool:
        return not (self.jobs or self.hung_up) and self.words[p.MAILED] == self._mail_read

    def reap(self) -> bool:
        job, words = self.jobs[0], self.words
        if words[p.STARTED] < job.seq:
            if not self.session.run_next():
                return False
        elif words[p.FINISHED] < job.seq:
            self.read_mail()
            if self.failure is not None:
                return False
            job.error = ShmvecError(
                "an interrupt cut this step short in the caller's process; reset the envs"
            )
            words[p.FINISHED] = job.seq
        self._retire()
        return True

    def silence(self) -> float:
        return 0.0
