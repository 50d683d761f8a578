"""Runs code in a group's workers: on a chosen one, or on whichever is idle.

The code is a function of the worker's `Session`. It keeps what must last in `session.state`, and
reaches its envs by `session.apply`. A result over 32 KiB comes back through shared memory.
A worker that dies or hangs is replaced while `max_restarts` allows, and its task runs again.
"""

import contextlib
import os
import select
import struct
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from time import monotonic
from typing import Any

from shmvec.ipc.channel import wait_readable
from shmvec.ipc.descriptors import Descriptor, explain_shortage
from shmvec.workers.group import WorkerGroup
from shmvec.workers.session import Session
from shmvec.workers.ticket import Ticket

_INDEX = struct.Struct("q")
_SHIFT_SECONDS = 0.25  # After this a worker hands in its results, so that they never pile up in it.
_LOOK_SECONDS = 0.02  # How often a long task asks whether its result is still wanted.


def start_task(
    group: WorkerGroup,
    worker: int,
    function: Callable[..., Any],
    *args: Any,
    descriptors: Sequence[Descriptor] = (),
) -> Ticket:
    """Queue `function(session, *args)` on one worker, behind whatever that has yet to do."""
    return group.submit(
        {worker: group.request(worker, function, *args, descriptors=descriptors)}, retries=None
    )


def finish_tasks(group: WorkerGroup, tasks: Sequence[Ticket]) -> list[Any]:
    """Wait for all of `tasks`, and return their results in order. Raises what they raised."""
    for task in tasks:
        group.wait(task)
    return group.results(tasks)


def _first_done(group: WorkerGroup, tasks: Sequence[Ticket]) -> list[Ticket]:
    """Wait until one of `tasks` is done, and return all that are."""
    group.wait_any(lambda: any(map(group.is_done, tasks)))
    return list(filter(group.is_done, tasks))


def map_tasks(
    group: WorkerGroup,
    function: Callable[..., Any],
    count: int,
    *args: Any,
    descriptors: Sequence[Descriptor] = (),
) -> list[Any]:
    """`[function(session, index, *args) for index in range(count)]`, each on whichever worker is idle.

    Workers draw the indices from a pipe, so none waits for the caller or behind a slow task, and one
    that dies holds no lock. An error or an interrupt closes the pipe, which calls off what is left.
    """
    results: dict[int, Any] = {}
    waiting, tickets = deque(range(count)), list[Ticket]()
    pids = group.supervisor.pids()
    ahead = 2 if None in pids and len(pids) > 1 else 1  # A caller that is running a task can send nothing.
    with explain_shortage():
        indices, inlet = Descriptor.pipe()
    with contextlib.closing(indices), contextlib.closing(inlet):
        os.set_blocking(indices.fileno(), False)
        os.set_blocking(inlet.fileno(), False)
        done: list[Ticket] = []
        while len(results) < count:
            _pour(waiting, inlet)
            if wait_readable([indices], 0):
                busy = [ticket.workers[0] for ticket in tickets]
                for worker in range(len(group.links)):
                    for _ in range(ahead - busy.count(worker)):
                        # Its own copy: after an interrupt, the ticket may yet be sent when ours is closed.
                        own = [*descriptors, Descriptor.open(os.dup, indices.fileno())]
                        tickets.append(
                            start_task(group, worker, _work_shift, function, args, descriptors=own)
                        )
            if done:  # Only now, so that their workers are busy again meanwhile.
                for shift in group.results(done):
                    results.update(shift)
                done = []
            elif tickets:
                done = _first_done(group, tickets)
                tickets = [ticket for ticket in tickets if ticket not in done]
            else:  # These went down with a worker.
                waiting.extend(index for index in range(count) if index not in results)
    return [results[index] for index in range(count)]


def heartbeat(session: Session) -> Callable[[], None]:
    """A function for a task to call after each env step. It counts the step, keeps `step_timeout` at
    bay, and ends a task of `map_tasks` that has been called off."""
    shift: _Shift | None = session.state.get(_Shift)

    def beat() -> None:
        session.beat(1)
        if shift is not None and monotonic() > shift.next_look:
            shift.look()

    return beat


def _pour(waiting: deque[int], inlet: Descriptor) -> None:
    with contextlib.suppress(BlockingIOError):
        while some := list(islice(waiting, select.PIPE_BUF // _INDEX.size)):  # Written whole or not at all.
            os.write(inlet.fileno(), b"".join(map(_INDEX.pack, some)))
            for _ in some:
                waiting.popleft()


class _CalledOff(BaseException):
    """Not an Exception, so that a task's own handlers let it pass."""


class _Shift:
    """A worker's end of the pipe."""

    def __init__(self, indices: Descriptor) -> None:
        self._indices = indices
        self._hang_up = select.poll()
        self._hang_up.register(indices, select.POLLHUP)
        self.next_look = 0.0

    def look(self) -> None:
        if self._hang_up.poll(0):
            raise _CalledOff
        self.next_look = monotonic() + _LOOK_SECONDS

    def draw(self) -> int | None:
        self.look()
        try:
            drawn = os.read(self._indices.fileno(), _INDEX.size)
        except BlockingIOError:
            return None
        return _INDEX.unpack(drawn)[0] if drawn else None


def _work_shift(session: Session, function: Callable[..., Any], args: Sequence[Any]) -> dict[int, Any]:
    results = {}
    end = monotonic() + _SHIFT_SECONDS
    session.state[_Shift] = shift = _Shift(session.descriptors[-1])
    try:
        while (index := shift.draw()) is not None:
            session.beat()
            results[index] = function(session, index, *args)
            if monotonic() > end:
                break
    except _CalledOff:
        results.clear()
    finally:
        del session.state[_Shift]
    return results
