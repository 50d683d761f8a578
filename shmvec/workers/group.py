"""The client: commits jobs, waits for them, and has failed workers replaced. It knows no arrays."""

import copy
import functools
import logging
import math
import os
import time
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from shmvec.buffers.schema import Schema
from shmvec.errors import EnvTimeoutError, UsageError
from shmvec.ipc import linux
from shmvec.ipc.channel import wait_readable
from shmvec.ipc.descriptors import Descriptor, explain_shortage
from shmvec.ipc.spinner import SPIN_NS, Spinner
from shmvec.ipc.stopwatch import Stopwatch
from shmvec.workers import faults
from shmvec.workers import protocol as p
from shmvec.workers.handles import InlineWiring
from shmvec.workers.lane import Lane
from shmvec.workers.link import SLICE_SECONDS, InlineLink, Job, Link, Request
from shmvec.workers.supervisor import Supervision

_GRACE_SECONDS = 0.3  # For other workers to fail in the same step, so that one error can report all.

log = logging.getLogger("shmvec")

#: A function to run in a worker, with its arguments after the session.
Call = tuple[Callable[..., Any], Sequence[Any]]


class WorkerGroup:
    """Every method may be interrupted anywhere; the next one takes up what it left."""

    def __init__(self, supervisor: Supervision, after_restart: Callable[[int, int], Call]) -> None:
        """`after_restart(worker, generation)` is the last step in setting up a replacement."""
        self.supervisor = supervisor
        self.schemas: dict[int, Schema] = {}
        self.links: list[Link] = []
        self._spinner = Spinner()
        self.lane = Lane(self._spinner)
        self.refusal: str | None = None  #: Why it can only be closed.
        self._after_restart = after_restart
        self._pid = os.getpid()
        self._committed: Sequence[Job] = ()
        self._remembered: list[dict[Hashable, Request]] = [{} for _ in supervisor.splits]
        self._troubled = False  # Some link may have a fault.
        self._final_stats: dict[str, Any] | None = None
        self._next_check = 0.0
        self._may_advise = True

    def connect(self) -> None:
        with explain_shortage(), faults.unwrap_start_failure():
            self._bell = linux.open_bell()
            for worker in range(len(self.supervisor.splits)):
                self.links.append(self._link(worker, self.supervisor.restarts[worker]))

    def close(self, timeout: float | None = None) -> None:
        if os.getpid() != self._pid:
            return
        self.refusal = "the pool is closed"
        try:
            self._final_stats = self.stats()
            for link in self.links:
                link.close()
        finally:
            self.supervisor.close(timeout)
        self._bell = Descriptor()
        self.links, self._remembered, self._committed, self.lane = [], [], (), Lane(self._spinner)

    def call_job(
        self,
        worker: int,
        function: Callable[..., Any],
        *args: Any,
        descriptors: Sequence[Descriptor] = (),
        keys: Sequence[Hashable] = (),
    ) -> Job:
        """A job that runs `function(session, *args)`. With `keys`, replacement workers run it too."""
        job = Job(worker, p.CALL | p.REQUEST | p.BELL)
        job.request = Request(self.links[worker].codec.dumps((function, args)), descriptors)
        job.keys, job.retry = keys, False
        return job

    def forget(self, key: Hashable) -> None:
        for remembered in self._remembered:
            remembered.pop(key, None)

    def result(self, job: Job) -> Any:
        """What a finished job sent back, if anything. Raises what it raised."""
        if job.error is not None:
            error, job.error = job.error, None  # Or its traceback and this job would form a cycle.
            raise error
        if job.reply is None:
            return None
        codec = self.links[job.worker].codec
        value = codec.loads(job.reply.payload)
        if job.reply.tag < 0:
            raise faults.raised(value, codec)
        return value

    def run(self, jobs: Sequence[Job]) -> list[Any]:
        """Submit calls, wait for them, and return their results."""
        self.submit(jobs)
        self.wait(jobs)
        return self.results(jobs)

    def results(self, jobs: Sequence[Job]) -> list[Any]:
        results, errors = [], []
        for job in jobs:
            try:
                results.append(self.result(job))
            except Exception as error:
                errors.append(error)
        if errors:
            try:
                raise faults.combine(errors)
            finally:
                errors.clear()
        return results

    def submit(self, jobs: Sequence[Job]) -> None:
        """Start these jobs: all of them, or none if an interrupt comes first."""
        if self._committed or self._troubled or self.lane.running:
            self.resume()
        self.lane.lap = 0
        self._committed = jobs  # The commit.
        links = self.links
        for job in jobs:
            links[job.worker].add(job)
        self._committed = ()

    def resume(self) -> None:
        """Finish what an interrupt cut short. Afterwards a job has been committed if it has a `seq`."""
        if self.lane.running:
            self.lane.hand_over()
        for job in self._committed:
            link = self.links[job.worker]
            if job not in link.jobs:
                link.add(job)
        self._committed = ()
        if self._troubled:
            self._recover()
        for link in self.links:
            link.flush()

    def wait(self, jobs: Sequence[Job], timeout: float = math.inf) -> None:
        """Wait until these jobs are done. After a timeout they go on, and can be waited for again."""
        if self._committed or self._troubled or self.lane.running:
            self.resume()
        links = self.links
        waited = None if timeout == math.inf else Stopwatch()
        for job in jobs:
            while not job.done:
                if not links[job.worker].reap():
                    self._supervise()
                    if waited and waited.elapsed() > timeout and not job.done:
                        raise self._timed_out([job for job in jobs if not job.done], timeout)
        if self._troubled:  # An env was rebuilt when no restart was left.
            self._recover()
        if self._may_advise and links[0].words[p.ASLEEP]:
            self._advise()

    def settle(self, jobs: Sequence[Job] | None = None) -> None:
        """Wait for those of `jobs` that were committed, by default for all, so their rows can be reused."""
        self.resume()
        if jobs is None:
            jobs = [job for link in self.links for job in link.jobs]
        self.wait([job for job in jobs if job.seq])

    def wait_any(self, enough: Callable[[], Any], timeout: float = math.inf) -> None:
        """Reap jobs as they finish, until `enough()`. The jobs in question must ring the bell."""
        if self._committed or self._troubled or self.lane.running:
            self.resume()
        awake = time.monotonic()
        waited = None if timeout == math.inf else Stopwatch()
        reaped = True
        while True:
            for link in self.links:
                while link.has_finished_job():
                    reaped = link.reap()
            now = time.monotonic()
            if now > self._next_check:  # Even when others keep the caller fed.
                reaped = self._supervise() or reaped
            first = self.links[0]
            if first.jobs and isinstance(first, InlineLink):
                reaped = first.reap() or self._supervise() or reaped
            if self._troubled:
                self._recover()
            if reaped:
                if enough():
                    return
                awake, reaped = now, False
            left = timeout - waited.elapsed() if waited else timeout
            if left < 0:
                raise self._timed_out([job for link in self.links for job in link.jobs], timeout)
            if first.jobs and isinstance(first, InlineLink):
                continue
            if now - awake < SPIN_NS / 1e9 and not self._spinner.is_resting():
                os.sched_yield()
                if ready := [link.words[p.FINISHED_AT] for link in self.links if link.has_finished_job()]:
                    self._spinner.came_back(max(ready))
            elif wait_readable([self._bell], min(SLICE_SECONDS, left)):
                linux.silence_bell(self._bell.fileno())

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

    def _link(self, worker: int, generation: int) -> Link:
        wiring = self.supervisor.attach(worker)
        link: Link
        if isinstance(wiring, InlineWiring):
            link = InlineLink(wiring, self.schemas, self._remembered[worker])
        else:
            link = Link(self.supervisor.codec, self.schemas, self._remembered[worker])
            link.connect(wiring, self._bell, self._spinner)
        link.generation, link.on_mail = generation, functools.partial(self._on_mail, worker)
        return link

    def _on_mail(self, worker: int) -> None:
        """Pass on a worker's log records, and count the envs that it has rebuilt."""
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

    def _supervise(self) -> bool:
        """Look in on every worker that owes a job. Returns whether any had to be replaced."""
        self._next_check = time.monotonic() + SLICE_SECONDS
        self._diagnose()
        if not self._troubled:
            return False
        self._recover()
        return True

    def _diagnose(self) -> None:
        supervisor = self.supervisor
        dead = supervisor.dead()  # First, so that all which the dead have said is read below.
        for worker, link in enumerate(self.links):
            if link.fault is not None or not link.unfinished():
                continue
            link.flush()
            link.read_mail()
            gone = link.hung_up or worker in dead
            option = "start_timeout" if link.words[p.REBUILDING] else "step_timeout"
            limit = getattr(supervisor, option)
            if link.fault is not None or (link.failure is None and not gone and link.silence() <= limit):
                continue
            self._troubled = True
            envs, row = supervisor.splits[worker], link.running_row()
            who = worker, envs, None if row is None else envs[row]
            if link.failure is not None:
                link.fault = faults.raised(link.failure, link.codec)
            elif gone:
                link.fault = faults.died(*who, *supervisor.autopsy(worker, hung=False))
            else:
                link.disbelieve()
                _, stack = supervisor.autopsy(worker, hung=True)
                link.fault = faults.hung(*who, option, limit, stack)

    def _recover(self) -> None:
        for worker in range(len(self.links)):
            while (fault := self.links[worker].fault) is not None:
                if not self._replace(worker, faults.headline(fault)):
                    del fault
                    raise self._give_up()
        self._troubled = False

    def _replace(self, worker: int, reason: str) -> bool:
        """Try once to replace a failed worker. Returns False if no restart is left."""
        old = self.links[worker]
        old.abandon()
        generation = old.generation + 1
        rebuilds = sum(link.restarts() - link.generation for link in self.links)
        try:
            with explain_shortage():
                if not self.supervisor.restart(worker, generation, reason, rebuilds):
                    return False
                link = self._link(worker, generation)
        except faults.StartFailed as failed:
            old.fault, old.generation = failed.error, generation
            return True
        replays = {id(request): request for request in self._remembered[worker].values()}
        for request in (
            *replays.values(),
            Request(link.codec.dumps(self._after_restart(worker, generation))),
        ):
            job = Job(worker, p.CALL | p.REQUEST)
            job.request, job.replay = request, True
            link.add(job)
        for job in old.jobs:
            if not job.done:
                job.reply = None
                link.add(job)
        link.earlier, link.earlier_rebuilds = old.counters(), old.earlier_rebuilds + old.rebuilds
        self.links[worker] = link  # This one store ends the fault; an interrupt before it starts over.
        return True

    def _give_up(self) -> Exception:
        first = next(link.fault for link in self.links if link.fault is not None)
        self.refusal = f"the pool has failed, and can only be closed: {faults.headline(first)}"
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline and any(
            link.fault is None and link.unfinished() and not isinstance(link, InlineLink)
            for link in self.links
        ):
            time.sleep(0.005)
            self._diagnose()
        error = faults.combine([link.fault for link in self.links if link.fault is not None])
        for link in self.links:  # Its traceback will hold the pool, which must stay collectable.
            link.fault = None
            link.jobs.clear()
        return error

    def _timed_out(self, jobs: Sequence[Job], timeout: float) -> Exception:
        workers = {job.worker for job in jobs if not job.done}
        ids: list[int] = []
        for worker in sorted(workers):
            envs, row = self.supervisor.splits[worker], self.links[worker].running_row()
            ids += envs if row is None else [envs[row]]
        if not ids:
            return UsageError(f"nothing finished within {timeout:g} s, and nothing is in flight")
        return EnvTimeoutError(f"{faults.name_envs(ids)} did not finish within {timeout:g} s", ids)

    def _advise(self) -> None:
        self._may_advise = False
        workers, envs = len(self.links), self.supervisor.splits[-1].stop
        asleep = self.links[0].words[p.ASLEEP]
        enough = min(envs, math.ceil(linux.usable_cores() * 100 / max(100 - asleep, 1)))
        if enough >= 2 * workers:
            warnings.warn(
                f"the workers sit idle for {asleep}% of each step, because their envs wait rather than "
                f"compute. num_workers={enough} would let those waits overlap.",
                stacklevel=5,
            )
