"""Who may use a pool: one thread at a time, in the process that made it, until it has ended."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from shmvec.errors import UsageError
from shmvec.ipc.descriptors import keep_from_forks
from shmvec.workers.group import WorkerGroup

P = ParamSpec("P")
T = TypeVar("T")
Owner = TypeVar("Owner")

IN_USE = "another thread is using this pool; use it from one thread at a time"


def exclusive(method: Callable[Concatenate[Owner, P], T]) -> Callable[Concatenate[Owner, P], T]:
    """Refuse a method while another thread is inside its object's `_gate`, or once the pool has ended."""

    @functools.wraps(method)
    def guarded(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> T:
        lock, group = self._gate
        try:  # Around the acquiring too, or an interrupt just after it would keep the lock for good.
            if not lock.acquire(False):
                raise UsageError(IN_USE)
            if group.refusal is not None:
                raise UsageError(group.refusal)
            return method(self, *args, **kwargs)
        finally:
            try:  # noqa: SIM105 (contextlib.suppress is Python code, in which a handler could run.)
                lock.release()
            except RuntimeError:
                pass

    return guarded


def close_unless_busy(lock: Any, group: WorkerGroup) -> None:
    """At exit, a daemon thread may be waiting on what `close` unmaps. The kernel then ends the workers."""
    if lock.acquire(False):
        group.close()


class ForkGuard:
    """Makes a forked child's copy of a pool refuse all work."""

    def __init__(self, group: WorkerGroup) -> None:
        self._group = group
        keep_from_forks(self)

    def close(self) -> None:
        self._group.refusal = "this pool belongs to the process that made it, and cannot be used after a fork"
