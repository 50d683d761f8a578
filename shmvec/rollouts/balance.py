"""Lets workers that run for a whole rollout take turns on the faster cores, so that they finish together.

Cores differ in speed: by design, or because a virtual one shares its hardware with other machines. The
kernel sees one busy worker on each and moves none, so a rollout would take as long as the slowest core does.
"""

import contextlib
import math
import os
import time

from shmvec.stepping.stepper import Stepper

_SHORTEST_SECONDS = 0.02  # Each look takes some tenths of a millisecond from a worker.
_SLOWER = 1.1  # Speeds that differ by less are taken for noise.
_LEAST_LEAD = 3  # In steps. A swap costs about one, since both workers lose their caches.


class Balancer:
    """For one rollout. It does nothing unless the workers have home cores, on which they begin."""

    def __init__(self, stepper: Stepper, horizon: int) -> None:
        self._stepper, self._horizon, count = stepper, horizon, len(stepper.splits)
        homes = [stepper.options.home_of(worker, count) for worker in range(count)]
        self._cores = [core for core in homes if core is not None and len(stepper.worker_pids) == count]
        self._first = self._last = self._steps()
        self._began = time.monotonic()
        self._due = self._began + _SHORTEST_SECONDS if self._cores else math.inf

    def tend(self) -> float:
        """Compare the workers if that is due. Returns the seconds until it next is."""
        if (now := time.monotonic()) >= self._due:
            steps = self._steps()
            done, speed = (
                [a - b for a, b in zip(steps, then, strict=True)] for then in (self._first, self._last)
            )
            self._swap(done, speed)
            # Halfway to the first worker's end, so that a long rollout has few swaps.
            left = (now - self._began) * (self._horizon / max(done) - 1) if any(done) else 0
            self._last, self._due = steps, now + max(left / 2, _SHORTEST_SECONDS)
        return self._due - now

    def _swap(self, done: list[float], speed: list[float]) -> None:
        """Exchange the cores of the last worker and the first, and so on inwards, where the gap has grown."""
        cores, order = self._cores, sorted(range(len(done)), key=done.__getitem__)
        for behind, ahead in zip(order[: len(order) // 2], reversed(order), strict=False):
            if done[ahead] - done[behind] >= _LEAST_LEAD and speed[ahead] > _SLOWER * speed[behind]:
                cores[behind], cores[ahead] = cores[ahead], cores[behind]
                _move({self._stepper.worker_pids[worker]: cores[worker] for worker in (behind, ahead)})

    def _steps(self) -> list[float]:
        """How many steps each worker has taken of each of its envs."""
        links, splits = self._stepper.group.links, self._stepper.splits
        return [link.counters()[0] / len(envs) for link, envs in zip(links, splits, strict=True)]


def _move(cores: dict[int, int]) -> None:
    """Move processes, by id, and leave them unpinned. None moves if one is kept off these cores."""
    allowed, pinned = dict[int, set[int]](), [{core} for core in cores.values()]
    try:
        allowed = {pid: os.sched_getaffinity(pid) for pid in cores}
        if all(each.issuperset(cores.values()) for each in allowed.values()):
            # All in C, so that no interrupt comes while one is pinned.
            list(map(os.sched_setaffinity, [*cores, *cores], [*pinned, *allowed.values()]))
    except OSError:  # One has died.
        for pid, each in allowed.items():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(pid, each)
