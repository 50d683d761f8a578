"""A group's link to a Ray actor. The queue is kept as for any worker, and Ray carries the calls."""

from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from shmvec.cluster.connection import check_connected
from shmvec.cluster.process import Address, Reply
from shmvec.ipc.channel import Message
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.workers import faults
from shmvec.workers.link import SLICE_SECONDS, Common, Link
from shmvec.workers.protocol import DONE, FINISHED, ISSUED, SETUP
from shmvec.workers.ticket import CallTicket, Ticket


class Actor:
    """One that has been asked for."""

    def __init__(
        self, handle: Any, explain: Callable[[Exception | None], Exception], start_timeout: float
    ) -> None:
        self.handle, self.explain, self.start_timeout = handle, explain, start_timeout
        self.address: Address | None = None  #: Set once it runs.
        self.failed = False

    def link(self, worker: int, common: Common) -> Link:
        return _ActorLink(worker, common, self)


class _ActorLink(Link):
    def __init__(self, worker: int, common: Common, actor: Actor) -> None:
        super().__init__(worker, common)
        self._actor, self._waited = actor, Stopwatch()
        self._results = {0: actor.handle.address.remote()}  # By place in the queue.

    def wait(self, number: int) -> bool:
        if self.done < number:
            self.sleep_for_any([self], SLICE_SECONDS)
        self.poll()
        return self.done >= number

    def poll(self) -> bool:
        """Take in the replies that are there, and keep the counters that a local worker keeps itself."""
        before = self.done
        while (result := self._next_result()) is not None and ray.wait([result], timeout=0)[0]:
            try:
                self._take_in(ray.get(result))
            except RayError as error:
                self._fail(self._actor.explain(error))
        if self.words[DONE] != self.done:
            self._retire(self.words[DONE])
            self.done = self.words[DONE]
        return self.done != before

    def sleep_for_any(self, links: Sequence[Link], seconds: float) -> None:
        due = [link._next_result() for link in links if isinstance(link, _ActorLink)]
        if results := [result for result in due if result is not None]:
            ray.wait(results, timeout=seconds)

    def has_news(self) -> bool:
        return self.is_busy() and self.fault is not None

    def silence(self) -> float:
        """The actor's own watchdog ends it if it hangs."""
        return 0.0

    def read_mail(self) -> None:
        self.poll()
        starting = self._actor.address is None and self.fault is None and not self.hung_up
        if starting and self._waited.elapsed() > self._actor.start_timeout:
            for ticket in self.unfinished():
                assert isinstance(ticket, CallTicket)
                ticket.retries = 0  # Waiting as long again is no remedy.
            self._fail(self._actor.explain(None))

    def _next_result(self) -> Any:
        if self.hung_up or self.fault is not None or not self.is_busy():
            return None
        check_connected()
        return self._results.get(0 if self._actor.address is None else self.words[FINISHED] + 1)

    def _send_request(self, seq: int, ticket: Ticket) -> bool:
        check_connected()
        assert ticket.requests is not None
        payload, shared, _ = ticket.requests[self.worker]
        self._results[seq] = self._actor.handle.run.remote(seq, self.words[FINISHED], payload, *shared)
        return True

    def _take_in(self, reply: Address | Reply) -> None:
        words = self.words
        if isinstance(reply, Address):
            self._actor.address = reply
            return
        order, number = self._entry(seq := words[FINISHED] + 1)
        if reply.broken or (reply.raised and order & SETUP):
            return self._fail(faults.raised(self.codec.loads(reply.payload), self.codec))
        if not order & SETUP:
            self._answer(number, Message(-number if reply.raised else number, reply.payload))
        words[FINISHED], words[DONE] = seq, number
        self._results = {at: result for at, result in self._results.items() if seq < at <= words[ISSUED]}

    def _fail(self, error: Exception) -> None:
        self._actor.failed, self.fault = True, error
        ray.kill(self._actor.handle)
