"""Which trainer holds which of a server's workers."""

import contextlib
import dataclasses
import itertools
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from shmvec.errors import ShmvecError, UsageError

_POLL_SECONDS = 0.02
_DYING_SECONDS = 0.5  # A trainer that has just been killed keeps its connection for a moment.
_MOST_LISTED = 12  # Counts in one message.


class ServerBusy(ShmvecError):
    """Other trainers hold envs that are needed."""


@dataclasses.dataclass(eq=False)
class Trainer:
    connection: socket.socket
    pid: int  #: 0 if it is in another PID namespace.
    program: str
    since: float = 0.0  #: When it got its lease.
    workers: list[int] = dataclasses.field(default_factory=list)  #: Its lease, in ascending order.

    def has_left(self) -> bool:
        hang_up = select.poll()
        hang_up.register(self.connection, select.POLLHUP)
        return bool(hang_up.poll(0))

    def hang_up(self) -> None:
        """Any thread may. It wakes the one that waits on the connection."""
        with contextlib.suppress(OSError):
            self.connection.shutdown(socket.SHUT_RDWR)

    def __str__(self) -> str:
        return f"{self.program} ({f'pid {self.pid}' if self.pid else 'in another container'})"


class Leases:
    """A worker is free once its trainer has hung up, though it may still be in that trainer's last step."""

    def __init__(self, sizes: Sequence[int], is_sound: Callable[[int], bool]) -> None:
        """`sizes` are the workers' env counts. A worker that is not `is_sound` has to be replaced first."""
        self._sizes, self._is_sound = dict(enumerate(sizes)), is_sound
        self._trainers: list[Trainer] = []  # With those that have left, until their workers are back.
        self._changed = threading.Condition()
        self._closed = False

    @contextlib.contextmanager
    def granted(self, trainer: Trainer, num_envs: int | None) -> Iterator[None]:
        """Set `trainer.workers` to some that hold `num_envs` envs, or to all for None.

        Raises:
            UsageError: No workers hold that many.
            ServerBusy: No free ones do.
        """
        if num_envs is not None and not choose(self._sizes, num_envs):
            raise UsageError(self._impossible(num_envs))
        with self._changed:
            trainer.workers, trainer.since = self._wait_for_workers(num_envs), time.monotonic()
            self._trainers.append(trainer)
        try:
            yield
        finally:
            with self._changed:
                self._trainers.remove(trainer)
                self._changed.notify_all()

    def describe(self) -> dict[str, Any]:
        """The "trainers", in the order in which they came, and the first of them as "trainer"."""
        with self._changed:
            trainers = [
                {
                    "pid": trainer.pid or None,
                    "program": trainer.program,
                    "seconds": time.monotonic() - trainer.since,
                    "num_envs": sum(self._sizes[worker] for worker in trainer.workers),
                    "workers": trainer.workers,
                }
                for trainer in self._present()
            ]
        return {"trainer": trainers[0] if trainers else None, "trainers": trainers}

    def close(self) -> None:
        """Hang up on all trainers, and wait until their leases have ended."""
        with self._changed:
            self._closed = True
            for trainer in self._trainers:
                trainer.hang_up()
            self._changed.wait_for(lambda: not self._trainers)

    def _wait_for_workers(self, num_envs: int | None) -> list[int]:
        """It waits a moment for the first choice, so that a trainer which comes back gets the same envs.
        Then it prefers workers that are ready to those that another trainer has left stuck or broken."""
        count = num_envs or sum(self._sizes.values())
        deadline = time.monotonic() + _DYING_SECONDS
        while not self._closed:
            present = self._present()
            free = self._without(present)
            ready = {w: size for w, size in self._without(self._trainers).items() if self._is_sound(w)}
            first_choice = choose(free, count)
            if first_choice and (ready.keys() >= set(first_choice) or len(first_choice) == len(free)):
                return first_choice
            if time.monotonic() > deadline:
                if first_choice:
                    return choose(ready, count) or first_choice
                raise ServerBusy(self._busy(present, num_envs))
            self._changed.wait(_POLL_SECONDS)
        raise ConnectionAbortedError

    def _present(self) -> list[Trainer]:
        return [trainer for trainer in self._trainers if not trainer.has_left()]

    def _without(self, trainers: Iterable[Trainer]) -> dict[int, int]:
        held = {worker for trainer in trainers for worker in trainer.workers}
        return {worker: size for worker, size in self._sizes.items() if worker not in held}

    def _impossible(self, num_envs: int) -> str:
        total, workers = sum(self._sizes.values()), len(self._sizes)
        fix = "--num-envs" if num_envs > total else "--workers"
        return (
            f"it leases whole workers, and has {workers} for its {total} envs, so num_envs can be "
            f"{_name_counts(self._sizes, num_envs)}, not {num_envs}; for other counts, restart it with "
            f"another {fix}"
        )

    def _busy(self, present: Sequence[Trainer], num_envs: int | None) -> str:
        first, free = present[0], self._without(present)
        others = f" and {len(present) - 1} more since" if len(present) > 1 else ""
        held = f"{first} has been attached for {time.monotonic() - first.since:.0f} s{others}"
        if num_envs is None:
            held += ", and it takes one trainer at a time"
            return (
                f"{held} unless each leases a part; num_envs can now be {_name_counts(free, 0)}"
                if free
                else held
            )
        left = f"num_envs can now be {_name_counts(free, num_envs)}" if free else "no env is free"
        return f"{held}, so {left}; to wait for {num_envs}, pass wait=None"


def choose(sizes: Mapping[int, int], count: int) -> list[int]:
    """Some of these workers whose sizes add up to `count`, adjacent ones if possible; empty if none do."""
    for start in sizes:
        total = 0
        for worker in itertools.takewhile(sizes.__contains__, itertools.count(start)):
            if (total := total + sizes[worker]) == count:
                return [*range(start, worker + 1)]
    return _sums(sizes).get(count, [])


def _sums(sizes: Mapping[int, int]) -> dict[int, list[int]]:
    """For each count that some of these workers hold, the lowest ones that do."""
    sums: dict[int, list[int]] = {0: []}
    for worker, size in sizes.items():
        sums |= {total + size: [*some, worker] for total, some in sums.items() if total + size not in sums}
    return sums


def _name_counts(sizes: Mapping[int, int], near: int) -> str:
    """The counts that these workers can hold. Of many, it gives both ends and those `near` one."""
    counts = sorted(_sums(sizes))[1:]
    shown = {counts[0], counts[-1], *sorted(counts, key=lambda count: abs(count - near))[:_MOST_LISTED]}
    words = [
        word
        for is_shown, run in itertools.groupby(counts, shown.__contains__)
        for word in (map(str, run) if is_shown else ["..."])
    ]
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else f"only {words[0]}"
