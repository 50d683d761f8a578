"""Keeps torch's idle threads in the trainer from spinning on the cores that the workers need.

After a parallel operation, each thread of the OpenMP team spins for milliseconds. OpenMP's own call for an
idle period ends the team. The next parallel operation starts one of the same size, so torch splits its work
as before, and no result changes.
"""

import ctypes
import functools
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from shmvec.ipc import linux
from shmvec.workers.link import Link

_PAUSE_SOFT = 1  # `omp_pause_soft`, which keeps the runtime's settings.
_THREAD_START_NS = 30_000  # An order must take longer than starting the team again.
_TICKETS_PER_LOOK = 32
#: With one of these set, the user has chosen how the threads wait.
_WAIT_VARIABLES = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME"


class IdleThreads:
    """Call `release` ahead of each ticket whose number is at least `due`."""

    def __init__(self) -> None:
        self.due = self._next_look = _TICKETS_PER_LOOK
        self._pause: Callable[[int], int] | None = None
        self._busy_ns = self._orders = 0

    def release(self, number: int, links: Sequence[Link]) -> None:
        """End the calling thread's team, if it would get in the way of these workers."""
        if number >= self._next_look:
            self._next_look = number + _TICKETS_PER_LOOK
            runtime = self._runtime if "torch._C" in sys.modules else None
            self._pause = runtime.omp_pause_resource_all if runtime and self._pays(runtime, links) else None
            self.due = number if self._pause else self._next_look
        if self._pause and not _flushes_denormals():
            self._pause(_PAUSE_SOFT)

    def _pays(self, runtime: Any, links: Sequence[Link]) -> bool:
        _, busy_ns, orders = links[0].counters()
        order_ns = (busy_ns - self._busy_ns) / max(orders - self._orders, 1)
        self._busy_ns, self._orders = busy_ns, orders
        idle: int = runtime.omp_get_max_threads() - 1
        return idle > 0 and idle + len(links) > self._cores and order_ns > idle * _THREAD_START_NS

    @functools.cached_property
    def _cores(self) -> int:
        return linux.usable_cores()

    @functools.cached_property
    def _runtime(self) -> Any:
        """The OpenMP library that torch is linked with, or None if it must be left alone."""
        path = getattr(sys.modules["torch._C"], "__file__", None)
        # A fork inherits the record of a team without its threads, and would wait for ever for them to end.
        if path is None or linux.is_fork() or any(name in os.environ for name in _WAIT_VARIABLES):
            return None
        try:
            library = ctypes.CDLL(path, os.RTLD_NOLOAD)  # Its names include those of its dependencies.
        except OSError:
            return None
        return library if hasattr(library, "omp_pause_resource_all") else None


def _flushes_denormals(smallest: float = 5e-324) -> bool:
    """A new thread inherits `torch.set_flush_denormal(True)`, which the present team may not have."""
    return smallest * 2 == 0
