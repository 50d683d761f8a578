"""The short way for the commonest job: one order for every worker, while nothing else is in flight.

It speaks the protocol as a `Link` does, but keeps no `Job`. At anything unusual (a long wait, mail, a
fault, an interrupt) the lap is handed over to the links as ordinary jobs, and they deal with it.
"""

from collections.abc import Callable, Sequence
from time import perf_counter_ns

from shmvec.ipc.semaphore import BusyError
from shmvec.ipc.spinner import Spinner
from shmvec.workers.link import InlineLink, Job, Link
from shmvec.workers.protocol import DEPTH, FINISHED, ISSUED, ISSUED_AT, MAILED, QUEUE


class Lane:
    def __init__(self, spinner: Spinner) -> None:
        self._spinner = spinner
        #: The number of the next lap, or 0 while the lane is shut. Whoever queues a job shuts it.
        self.lap = 0
        #: The number and order of a lap that has been committed and has not ended.
        self.running: tuple[int, int] | None = None
        self._links: Sequence[Link] = ()
        self._outward: list[tuple[memoryview, int, Callable[[], None]]] = []
        self._homeward: list[tuple[memoryview, int, Callable[[float], None], int, Link]] = []
        self._run_own: Callable[[], int] | None = None  # The share that the caller steps itself.

    def open(self, links: Sequence[Link]) -> None:
        """Open the lane, if all links are idle. Lap k is job `base + k` of each."""
        if all(link.is_idle() for link in links):
            self._links = links
            self._outward = [(link.words, link.words[ISSUED], link.wake) for link in links]
            self._homeward = [
                (link.words, link.words[ISSUED], link.take_token, link.words[MAILED], link) for link in links
            ]
            self._run_own = links[0].session.run_next if isinstance(links[0], InlineLink) else None
            self.lap = 1

    def run(self, order: int) -> Sequence[Job]:
        """Run a lap. Returns the jobs that the caller still has to wait for; usually none."""
        lap, self.lap = self.lap, 0
        now = perf_counter_ns()
        self.running = lap, order  # The commit.
        for words, base, wake in self._outward:  # As `Link._issue`.
            seq = base + lap
            words[QUEUE + 2 * (seq % DEPTH)] = order
            words[ISSUED_AT] = now
            words[ISSUED] = seq
            wake()
        if self._run_own is not None and not self._run_own():
            return self.hand_over()
        for words, base, take_token, mailed, link in self._homeward:
            if words[FINISHED] < base + lap and not self._spinner.until(words, FINISHED, base + lap):
                return self.hand_over(link)
            try:
                take_token(0)
            except BusyError:
                return self.hand_over(link)
            if words[MAILED] != mailed:
                link.return_token()
                return self.hand_over(link)
        self.running = None
        self.lap = lap + 1
        return ()

    def hand_over(self, first: Link | None = None) -> list[Job]:
        """Turn the running lap into jobs, for `first` and the links after it. It can be done again."""
        assert self.running is not None
        lap, order = self.running
        jobs = []
        for worker in range(self._links.index(first) if first else 0, len(self._homeward)):
            _, base, *_, link = self._homeward[worker]
            jobs.append(job := Job(worker, order))
            job.seq = base + lap
            link.jobs.clear()
            link.jobs.append(job)
        self.running = None
        return jobs
