"""A group of workers: sends them orders, waits for those, and has failed workers replaced.

It knows processes and calls, and no arrays. Every method may be interrupted anywhere, and the next one takes
up what it left.
"""

import copy
import functools
import itertools
import logging
import os
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from math import inf
from time import monotonic, perf_counter_ns
from typing import Any

from shmvec.errors import WorkerDiedError
from shmvec.ipc import linux
from shmvec.ipc.descriptors import explain_shortage
from shmvec.ipc.spinner import SPIN_NS
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.workers import diagnosis, faults
from shmvec.workers import protocol as p
from shmvec.workers.inline_link import InlineLink
from shmvec.workers.link import SLICE_SECONDS, Common, Link
from shmvec.workers.openmp import IdleThreads
from shmvec.workers.protocol import DEPTH, DONE, FAN_OUT, ISSUED, ISSUED_AT, MAILED, QUEUE, RELAY, REQUEST
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervision
from shmvec.workers.ticket import CallTicket, Request, Ticket

_GRACE_SECONDS = 0.3  # For other workers to fail in the same step, so that one error can report all.
_MOST_WOKEN_DIRECTLY = 8  # Up to this many workers, waking each costs the caller less than a relay's delay.

log = logging.getLogger("shmvec")

#: A function to run in a worker, its arguments after the session, and the descriptors that go with it.
Call = tuple[Callable[..., Any], Sequence[Any], Sequence[Any]]


class WorkerGroup:
    def __init__(
        self, supervisor: Supervision, after_restart: Callable[[int, int], Call], *, independent: bool = False
    ) -> None:
        """`after_restart(worker, generation)` is the last step in setting up a replacement.

        A worker that fails when no restart is left ends the whole group. If the workers are `independent`,
        it fails only its own calls.
        """
        self.supervisor = supervisor
        self.links: list[Link] = []
        self.numbers = itertools.count(1)  #: For tickets.
        self.refusal: str | None = None  #: Why it can only be closed.
        #: Whether envs may report a restart that `restarts` does not count, as after recycling.
        self.may_report_restarts = False
        count = len(supervisor.splits)
        relays = count > _MOST_WOKEN_DIRECTLY and None not in supervisor.pids()
        #: For an order to all workers while they are idle: the flag to add, and the sequence to send it in.
        #: With relays that is backwards, so that an order is in every queue before any worker wakes.
        self.to_all: tuple[int, Sequence[int]] = (
            (RELAY, [*range(count)][::-1]) if relays else (0, [*range(count)])
        )
        with explain_shortage():
            self._common = Common(supervisor.codec, linux.open_bell(), relays)
        self.schemas = self._common.schemas
        self.unclaimed = self._common.replies  #: By number: replies that no ticket holds yet.
        self._after_restart, self._independent = after_restart, independent
        self._pid = os.getpid()
        self._sending: Ticket | None = None  # Committed with `_others`, and maybe not yet in every queue.
        self._others: Sequence[Ticket] = ()
        self._troubled = False  # Some link may have a fault.
        self._final_stats: dict[str, Any] | None = None
        self._next_check = 0.0
        self._may_advise = True
        self._idle_threads = IdleThreads()

    def connect(self) -> None:
        """Link to the workers that the supervisor has started since the last time."""
        with explain_shortage(), faults.unwrap_start_failure():
            for worker in range(len(self.links), len(self.supervisor.splits)):
                self.links.append(self._link(worker, self.supervisor.restarts[worker]))
            for link in self.links:
                self._send_relays(link, self.links)

    def remove(self, workers: Iterable[int]) -> None:
        """End these workers. Their unfinished calls fail, and their places stay empty."""
        self.resume_sending()
        workers = list(workers)
        count = len(self.supervisor.splits)
        never_linked = range(len(self.links), count)
        self.links += [Link(worker, self._common) for worker in never_linked]
        for link in [self.links[worker] for worker in workers if worker < count]:
            link.abandon()
            link.fail(link.unfinished(), WorkerDiedError(f"{self.supervisor.name(link.worker)} was stopped"))
        self.supervisor.remove(workers)

    def recycle(self, handovers: Mapping[int, Request]) -> None:
        """Replace these idle workers. That counts as no restart, and each replacement runs its request in
        place of `after_restart`."""
        self.resume()
        self.may_report_restarts = self._troubled = True
        for worker, request in handovers.items():
            self.links[worker].handover = request
        self._recover()
        self.run({worker: self.request(worker, Session.beat) for worker in handovers})

    def close(self, timeout: float | None = None) -> None:
        if os.getpid() != self._pid:
            return
        self.refusal = "the pool is closed"
        try:
            self._final_stats = self.stats()
            for link in self.links:
                link.close()
        finally:
            self.links, self._sending, self._others = [], None, ()
            self._common.bell.close()
            self.supervisor.close(timeout)

    # Calls

    def request(
        self,
        worker: int,
        function: Callable[..., Any],
        *args: Any,
        descriptors: Sequence[Any] = (),
        keys: Sequence[Hashable] = (),
    ) -> Request:
        """One that runs `function(session, *args)`. With `keys`, replacements of the worker run it too."""
        return Request(self.links[worker].codec.dumps((function, args)), descriptors, keys)

    def prepare_call(self, requests: Mapping[int, Request], retries: int | None = 0) -> Ticket:
        """A ticket for these requests, by worker. By default, a call that its worker dies in fails."""
        return CallTicket(next(self.numbers), requests, retries)

    def submit(self, requests: Mapping[int, Request], retries: int | None = 0) -> Ticket:
        self.send(ticket := self.prepare_call(requests, retries))
        return ticket

    def run(self, requests: Mapping[int, Request]) -> list[Any]:
        """Submit calls, wait for them, and return their results."""
        self.wait(ticket := self.submit(requests))
        return self.results([ticket])

    def forget(self, key: Hashable) -> None:
        for link in self.links:
            link.remembered.pop(key, None)

    def result(self, ticket: Ticket, worker: int) -> Any:
        """What a worker sent back for a finished ticket, if anything. Raises what it raised."""
        if ticket.replies is None or worker not in ticket.replies:
            return None
        if isinstance(reply := ticket.replies[worker], Exception):
            raise reply
        codec = self.links[worker].codec
        value = codec.loads(reply.payload)
        if reply.tag < 0:
            raise faults.raised(value, codec)
        return value

    def results(self, tickets: Iterable[Ticket]) -> list[Any]:
        """One for each worker of each ticket. Raises the first error, with the others in its notes."""
        return faults.gather(
            functools.partial(self.result, ticket, worker) for ticket in tickets for worker in ticket.workers
        )

    # Sending and waiting

    def send(self, ticket: Ticket, others: Sequence[Ticket] = ()) -> None:
        """Start a ticket, and `others` after it: all of them, or none if an interrupt comes first."""
        if self._sending is not None or self._troubled:
            self.resume()
        links = self.links
        if ticket.number >= self._idle_threads.due:
            self._idle_threads.release(ticket.number, links)
        self._others = others
        self._sending = ticket  # The commit.
        now = perf_counter_ns()
        while True:
            ticket.sent = True
            order = ticket.order
            number = ticket.number
            for worker in ticket.workers:
                link = links[worker]
                words = link.words
                seq = words[ISSUED] + 1
                if order & REQUEST or seq > link.room:
                    link.send_later(ticket)
                    continue
                entry = QUEUE + 2 * (seq % DEPTH)
                words[entry] = order
                words[entry + 1] = number
                words[ISSUED_AT] = now
                words[ISSUED] = seq
                if worker < FAN_OUT or not order & RELAY:
                    wake = link.wake
                    wake()
            if not others:
                break
            ticket, *others = others
        self._sending = None

    def resume(self) -> None:
        """Finish what an interrupt cut short."""
        self.resume_sending()
        if self._troubled:
            self._recover()

    def resume_sending(self) -> None:
        for ticket in () if self._sending is None else (self._sending, *self._others):
            ticket.sent = True
            for worker in ticket.workers:
                link = self.links[worker]
                if link.last_number() < ticket.number:
                    link.send_later(ticket)
                link.flush()
                link.wake_again()
        self._sending = None

    def wait(self, ticket: Ticket, timeout: float = inf) -> None:
        """Wait until a ticket is done. After a timeout it goes on, and can be waited for again."""
        if self._sending is not None or self._troubled:
            self.resume()
        number = ticket.number
        waited = None if timeout == inf else Stopwatch()
        for worker in ticket.workers:
            link = self.links[worker]
            words = link.words
            done = words[DONE]
            if done < number:
                done = link.spin(words, DONE, number)
            if done >= number and words[MAILED] == link.quiet_at:
                link.done = done
            else:
                self._wait_long(ticket, worker, timeout, waited)
        if self.unclaimed:
            self.replies(ticket)

    def _wait_long(self, ticket: Ticket, worker: int, timeout: float, waited: Stopwatch | None) -> None:
        links = self.links
        while not links[worker].wait(ticket.number):
            if monotonic() > self._next_check or links[worker].hung_up or links[worker].failure:
                self._supervise()
            if waited and waited.elapsed() > timeout and (error := self.timed_out([ticket], timeout)):
                raise error
        if self._troubled:  # An env was rebuilt when no restart was left.
            self._recover()

    def replies(self, ticket: Ticket) -> Iterable[int]:
        """The workers that have a `result` for a ticket that is done."""
        if ticket.number in self.unclaimed:
            for worker, reply in self.unclaimed[ticket.number].items():
                ticket.answer(worker, reply)
            del self.unclaimed[ticket.number]
        return ticket.replies or ()

    def is_done(self, ticket: Ticket) -> bool:
        """As far as `wait` and `wait_any` have seen."""
        return min([self.links[worker].done for worker in ticket.workers]) >= ticket.number

    def wait_any(self, enough: Callable[[], Any], timeout: float = inf) -> bool:
        """Take in tickets as they finish, until `enough()` or the timeout. They must have the flag BELL."""
        if self._sending is not None or self._troubled:
            self.resume()
        waited = None if timeout == inf else Stopwatch()
        spinner, links = self._common.spinner, self.links
        news, awake = True, monotonic()
        while True:
            for link in links:
                news = link.poll() or news
            now = monotonic()
            if now > self._next_check or self._troubled:  # Even when others keep the caller busy.
                self._supervise()
                news = True
            if news and enough():
                return True
            left = timeout - waited.elapsed() if waited else timeout
            if left <= 0:
                return False
            if news:
                news, awake = False, now
            elif now - awake < SPIN_NS / 1e9 and not spinner.is_resting():
                os.sched_yield()
                if ready := [link.words[p.DONE_AT] for link in links if link.words[DONE] != link.done]:
                    spinner.came_back(max(ready))
            else:
                self.sleep(left)
                self._next_check = 0.0 if any(link.has_news() for link in links) else self._next_check

    def sleep(self, seconds: float = SLICE_SECONDS) -> None:
        """Until a ticket with the flag BELL may have finished, or one slice. Any thread may call it."""
        if links := self.links:
            links[0].sleep_for_any(links, min(seconds, SLICE_SECONDS))

    def settle(self) -> None:
        """Wait for all that has been sent, and drop the replies of steps."""
        self.resume()
        for worker, link in enumerate(self.links):
            self.wait(Ticket(link.last_number(), 0, [worker]))
        self.unclaimed.clear()

    def timed_out(self, tickets: Iterable[Ticket], timeout: float) -> Exception | None:
        """The error for those of `tickets` that are not done."""
        return diagnosis.timed_out(self.links, self.supervisor, tickets, timeout)

    def restarts(self) -> int:
        """How many workers have been replaced, and envs rebuilt."""
        return sum([link.restarts() for link in self.links])

    def stats(self) -> dict[str, Any]:
        if self._final_stats is not None:
            return copy.deepcopy(self._final_stats)
        workers = []
        for link, envs, pid in zip(self.links, self.supervisor.splits, self.supervisor.pids(), strict=False):
            steps, busy_ns, jobs = link.counters()
            workers.append({
                "pid": pid, "envs": len(envs), "steps": steps, "jobs": jobs,
                "busy_seconds": busy_ns / 1e9, "restarts": link.restarts(),
            })  # fmt: skip
        return {
            "steps": sum(worker["steps"] for worker in workers),
            "restarts": self.restarts(),
            "control_bytes": sum(link.channel.traffic for link in self.links),
            "workers": workers,
        }

    # Links

    def _link(self, worker: int, generation: int) -> Link:
        link = self.supervisor.attach(worker).link(worker, self._common)
        link.generation, link.on_mail = generation, functools.partial(self._on_mail, worker)
        return link

    def _send_relays(self, link: Link, links: Sequence[Link]) -> None:
        """Tell a worker which of `links` it wakes. Worker w wakes the `FAN_OUT` from `FAN_OUT * (w + 1)`."""
        first = FAN_OUT * (link.worker + 1)
        if files := [each.wake_file for each in links[first : first + FAN_OUT] if each.wake_file]:
            link.send_setup(Request(link.codec.dumps((Session.set_relays, ())), files))

    def _on_mail(self, worker: int) -> None:
        """Pass on a worker's log records, count the envs that it has rebuilt, and act on its advice."""
        self.supervisor.listen(worker)
        link, most = self.links[worker], self.supervisor.max_restarts
        while link.fault is None and (reports := link.to_count.get(link.rebuilds + 1)):
            error = faults.raised(reports, link.codec)
            if self.restarts() >= most:
                self._troubled, link.fault = True, error
            else:
                link.rebuilds += 1
                del link.to_count[link.rebuilds]
                log.warning("rebuilding an env (%d of %d): %s", self.restarts(), most, faults.headline(error))
        if link.asleep and self._may_advise:
            self._may_advise = False
            diagnosis.advise_more_workers(self.supervisor, link.asleep)

    # Faults

    def _supervise(self) -> None:
        """Check on every worker that has unfinished orders, and replace those that have failed."""
        self._next_check = monotonic() + SLICE_SECONDS
        self._diagnose()
        if self._troubled:
            self._recover()

    def _diagnose(self) -> None:
        dead = self.supervisor.dead()  # First, so that all which the dead have sent is read below.
        for link in self.links:
            if link.is_busy():
                if link.fault is None and diagnosis.has_failed(link, self.supervisor, link.worker in dead):
                    self._troubled = True
                    link.fault = diagnosis.explain(link, self.supervisor, link.worker in dead)
                self._troubled = self._troubled or link.fault is not None
            elif link.worker in dead:  # It may have died between publishing FINISHED and DONE.
                link.words[DONE] = link.last_number()

    def _recover(self) -> None:
        if len(together := list(filter(_awaits_recycling, self.links))) > 1:
            self._recycle(together)
        for worker in range(len(self.links)):
            if _awaits_recycling(self.links[worker]):
                self._recycle([self.links[worker]])
            while (link := self.links[worker]).fault is not None:
                link.abandon()
                self._fail_spent_ticket(link)
                if self._independent and not link.unfinished():
                    break  # It is replaced when it is next needed.
                if self._replace(link):
                    continue
                if not self._independent:
                    raise self._give_up()
                link.fail(link.unfinished(), link.fault)
                break
        self._troubled = False

    def _recycle(self, links: Sequence[Link]) -> None:
        """Start their replacements together. Only a worker that fails by itself needs a restart."""
        for link in links:
            link.abandon()
        try:
            with explain_shortage():
                self.supervisor.recycle([link.worker for link in links])
                for link in links:
                    self._take_over(link, self._link(link.worker, link.generation))
        except faults.StartFailed as failed:
            if len(links) == 1:
                links[0].fault = failed.error
            else:
                log.warning("recycling the workers one at a time, after: %s", faults.headline(failed.error))

    def _fail_spent_ticket(self, link: Link) -> None:
        """Fail the oldest unfinished ticket if no other worker may run it."""
        assert link.fault is not None
        for ticket in link.unfinished()[:1]:
            spent = isinstance(ticket, CallTicket) and ticket.retries == 0
            if spent and (self._independent or link.was_running(ticket)):
                link.fail([ticket], link.fault)

    def _replace(self, old: Link) -> bool:
        """Try once to replace a failed worker. Returns False if no restart is left."""
        assert old.fault is not None
        worker, generation = old.worker, old.generation + 1
        rebuilds = sum(link.restarts() - link.generation for link in self.links)
        try:
            with explain_shortage():
                if not self.supervisor.restart(worker, generation, faults.headline(old.fault), rebuilds):
                    return False
                link = self._link(worker, generation)
        except faults.StartFailed as failed:
            _use_retry(old)
            old.fault, old.generation = failed.error, generation
            return True
        self._take_over(old, link)
        return True

    def _take_over(self, old: Link, link: Link) -> None:
        worker, setup = old.worker, old.handover
        if setup is None:
            function, args, descriptors = self._after_restart(worker, link.generation)
            setup = Request(link.codec.dumps((function, args)), descriptors)
        link.take_over(old, [setup])
        links = [link if each is old else each for each in self.links]
        for each in {link, links[max(worker // FAN_OUT - 1, 0)]}:
            self._send_relays(each, links)
        _use_retry(old)
        self.links[worker] = link  # This one store ends the fault; an interrupt before it starts over.

    def _give_up(self) -> Exception:
        first = next(link.fault for link in self.links if link.fault is not None)
        self.refusal = f"the pool has failed, and can only be closed: {faults.headline(first)}"
        deadline = monotonic() + _GRACE_SECONDS
        while monotonic() < deadline and any(
            link.fault is None and link.is_busy() and not isinstance(link, InlineLink) for link in self.links
        ):
            time.sleep(0.005)
            self._diagnose()
        error = faults.combine([link.fault for link in self.links if link.fault is not None])
        for link in self.links:  # Its traceback will hold the pool, which must stay collectable.
            link.fault = None
            link.drop_tickets()
        return error


def _awaits_recycling(link: Link) -> bool:
    return link.handover is not None and link.fault is None


def _use_retry(failed: Link) -> None:
    """Once a restart has ended, so that one which an interrupt makes start over counts once."""
    for ticket in failed.unfinished()[:1]:
        if isinstance(ticket, CallTicket) and ticket.retries:
            ticket.retries -= 1
