"""A timeline of what each worker does, in the Chrome trace format that Perfetto opens.

Workers log into shared memory that the caller owns. So ending a trace asks nothing of them, and the file is
written even when one has died or hangs.
"""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator, Sequence
from time import perf_counter_ns
from typing import Any, TextIO

import numpy as np

from shmvec.buffers.arena import Arena
from shmvec.errors import UsageError
from shmvec.ipc.descriptors import Descriptor
from shmvec.stepping.stepper import Stepper
from shmvec.workers import protocol as p
from shmvec.workers.faults import name_envs
from shmvec.workers.options import check_integer
from shmvec.workers.session import Session

FORMAT_VERSION = 1
MAX_EVENTS = 200_000

# An event is three words: what, start and end. `what` is an env's index for that env's reset, the negative
# of an order's kind, or this.
_JOINED = -p.FLAGS
_JOBS = {-p.STEP: "step", -p.RESET: "reset", -p.CALL: "call"}
_KIND = p.STEP | p.RESET | p.CALL
_KEY = "trace"

_traced: weakref.WeakSet[Stepper] = weakref.WeakSet()


class _Log:
    """The newest `depth` events of each worker, in a ring of its own."""

    def __init__(self, workers: int, depth: int, descriptor: Descriptor | None = None) -> None:
        fields = {
            "on": ((1,), np.int64),
            "counts": ((workers, 16), np.int64),  # Only the first of each row, so no cache line is shared.
            "events": ((workers, depth + 1, 3), np.int64),  # One more, which may be half written.
        }
        arena = Arena(fields, "the trace (see max_events)", descriptor)
        self.descriptor, self.depth = arena.descriptor, depth
        self.on, self.counts, self.events = (arena[name] for name in fields)

    def read(self, worker: int) -> tuple[list[list[int]], int]:
        """A worker's events, in the order in which they ended, and how many older ones were overwritten."""
        written = int(self.counts[worker, 0])
        ring = self.events[worker].copy()
        oldest = max(int(self.counts[worker, 0]) - self.depth, 0)  # It may have written on meanwhile.
        return ring[np.arange(oldest, written) % len(ring)].tolist(), oldest


@contextlib.contextmanager
def tracing(stepper: Stepper, path: str | os.PathLike[str], max_events: int) -> Iterator[None]:
    """See `StepperOwner.trace`."""
    workers = len(stepper.splits)
    depth = check_integer("max_events", max_events, workers) // workers
    if stepper in _traced:
        raise UsageError("this pool is already being traced; leave that `with` block first")
    log = _Log(workers, depth)
    # Opened now, so that a bad path costs no run; and an earlier file stays until there is a new trace.
    with open(os.fspath(path), "a", encoding="ascii") as file:
        try:
            _traced.add(stepper)
            log.on[0] = 1
            starts = [envs.start for envs in stepper.splits]
            stepper.broadcast(_join, starts, depth, descriptors=[log.descriptor], key=_KEY)
            origin = perf_counter_ns()
            try:
                yield
            finally:
                log.on[0] = 0
                _write(file, log, stepper.splits, origin)
        finally:
            log.on[0] = 0
            stepper.group.forget(_KEY)
            _traced.discard(stepper)


def _write(file: TextIO, log: _Log, splits: Sequence[range], origin: int) -> None:
    if os.path.isfile(file.name):
        file.truncate(0)
    file.write('{"traceEvents": [\n' + json.dumps(_label("process_name", 0, "shmvec")))
    dropped = 0
    for worker, envs in enumerate(splits):
        events, overwritten = log.read(worker)
        dropped += overwritten
        title = _label("thread_name", worker + 1, f"worker {worker}: {name_envs(envs)}")
        for event in (title, *_spans(events, worker + 1, origin)):
            file.write(",\n" + json.dumps(event, separators=(",", ":")))
    about = {"format": "shmvec-trace", "version": FORMAT_VERSION, "dropped_events": dropped}
    file.write(f'\n], "otherData": {json.dumps(about)}}}\n')


def _label(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}


def _spans(events: list[list[int]], track: int, origin: int) -> Iterator[dict[str, Any]]:
    """A worker's events from `origin` on, with a wait in each gap between two orders."""

    def span(name: str, start: int, end: int) -> dict[str, Any]:
        # Two nanoseconds short: a viewer may drop a span that rounding makes overlap the one before.
        times = {"ts": (start - origin) / 1e3, "dur": max(end - start - 2, 0) / 1e3}
        return {"name": name, "ph": "X", "pid": 1, "tid": track, **times}

    idle_since = None
    for what, start, end in events:
        if start < origin:
            continue
        if what >= 0:
            yield span("env reset", start, end) | {"args": {"env": what}}
        elif what == _JOINED:  # After `origin`, only a replacement joins.
            yield span("restart", start if idle_since is None else idle_since, end)
            idle_since = end
        elif idle_since is None or start >= idle_since:  # Not the call in which it joined.
            if idle_since is not None:
                yield span("wait", idle_since, start)
            yield span(_JOBS[what], start, end)
            idle_since = end


# The rest runs in the workers.


def _join(session: Session, starts: list[int], depth: int) -> None:
    log = _Log(len(starts), depth, session.descriptors[0])
    if _KEY not in session.state:
        session.state[_KEY] = _Recorder(session)
    session.state[_KEY].record_into(log, starts.index(session.envs.start))


class _Recorder:
    """A session's observer while it is traced. It takes itself out at the first order after that."""

    def __init__(self, session: Session) -> None:
        self._session, self._earlier = session, session.observer
        session.observer = self

    def record_into(self, log: _Log, worker: int) -> None:
        self._on, self._count = log.on.data, log.counts[worker].data
        self._words, self._length = log.events[worker].reshape(-1).data, log.depth + 1
        self._session.buffers.on_reset = self._on_reset
        now = perf_counter_ns()
        self._add(_JOINED, now, now)

    def __call__(self, order: int, start: int, end: int) -> None:
        if self._earlier is not None:
            self._earlier(order, start, end)
            end = perf_counter_ns()
        if self._on[0]:
            self._add(-(order & _KIND), start, end)
            return
        session = self._session
        session.buffers.on_reset = None
        if session.observer is self:  # Otherwise a later observer calls this one, and must go on doing so.
            session.observer = self._earlier
            del session.state[_KEY]

    def _on_reset(self, row: int, start: int) -> None:
        self._add(self._session.envs[row], start, perf_counter_ns())

    def _add(self, what: int, start: int, end: int) -> None:
        words, count = self._words, self._count[0]
        at = 3 * (count % self._length)
        words[at], words[at + 1], words[at + 2] = what, start, end
        self._count[0] = count + 1
