"""The two ceilings: bare env loops, one process per core, that move no data.

In the free one the processes run independently, which bounds first-ready stepping. In the lockstep one they
meet at a spin barrier after each round, which bounds `step()`.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from shmvec.bench.contenders import sample_actions
from shmvec.bench.host import Guest, Host, HostGroup
from shmvec.bench.kinds import EnvFn
from shmvec.bench.measure import Contender, Slice
from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.segment import Segment

_STRIDE = 16  # Counters of 8 bytes lie two cache lines apart, since CPUs fetch lines in pairs.
_FAILED = 1 << 62


@contextlib.contextmanager
def ceilings(fns: Sequence[EnvFn], *, timeout: float | None = 120) -> Iterator[dict[str, Contender]]:
    """The contenders "free_ceiling" and "lockstep_ceiling", which share one set of envs."""
    count = min(linux.usable_cores(), len(fns))
    cores = linux.allowed_cores()
    counters = Segment.create(8 * _STRIDE * count, "the ceiling's barrier")
    with contextlib.closing(counters.descriptor), HostGroup(timeout=timeout) as group:
        loops = []
        for rank in range(count):
            host = Host(group)
            if count == len(cores):  # With cores to spare, the scheduler knows best which ones to use.
                host.ask(linux.pin_to, cores[rank])
            loops.append(host.open(_bare_loop, fns[rank::count], rank, descriptors=[counters.descriptor]))
        yield {f"{kind}_ceiling": partial(_turn, loops, kind) for kind in ("lockstep", "free")}


def _turn(loops: list[Guest], kind: str, seconds: float) -> Slice:
    tickets = [loop.ask(kind, seconds) for loop in loops]
    turns: list[Slice] = [loop.host.answer(ticket) for loop, ticket in zip(loops, tickets, strict=True)]
    first = turns[0]
    if kind == "lockstep":  # All made the same rounds, and the first one's clock decided when to stop.
        steps = sum(turn.steps for turn in turns)
    else:
        steps = first.seconds * sum(turn.rate for turn in turns)
    return replace(
        first,
        steps=steps,
        cpu_seconds=first.seconds * sum(turn.cpu_seconds / turn.seconds for turn in turns),
    )


@contextlib.contextmanager
def _bare_loop(fns: Sequence[EnvFn], rank: int, counters: Descriptor) -> Iterator[_BareLoop]:
    with contextlib.ExitStack() as stack:
        envs = [stack.enter_context(contextlib.closing(fn())) for fn in fns]
        yield _BareLoop(envs, rank, memoryview(Segment(counters).memory).cast("q"))


class _BareLoop:
    """One process's envs. Its shared counter is twice the number of barriers that it has reached, plus one if
    this barrier is to be the last. Only rank 0 adds the one.
    """

    def __init__(self, envs: list[Any], rank: int, counters: memoryview) -> None:
        self._envs = envs
        self._steps = [env.step for env in envs]
        self._ended = [True] * len(envs)
        self._actions = itertools.cycle(sample_actions(envs[0].action_space, len(envs), seed=rank))
        self._counters = counters
        self._own = rank * _STRIDE
        self._others = [index for index in range(0, len(counters), _STRIDE) if index != self._own]
        self._reached = 0

    def free(self, seconds: float) -> Slice:
        return self._run(seconds, lambda late: late)

    def lockstep(self, seconds: float) -> Slice:
        return self._run(seconds, self._barrier)

    def _run(self, seconds: float, is_last: Callable[[bool], bool]) -> Slice:
        clock, rounds = time.perf_counter, 0
        try:
            self._round()
            self._barrier(False)
            cpu, start = time.process_time(), clock()
            while not rounds or not is_last(clock() - start >= seconds):
                self._round()
                rounds += 1
        except BaseException:
            self._counters[self._own] = _FAILED  # Lets the others through every barrier.
            raise
        return Slice(rounds * len(self._envs), clock() - start, time.process_time() - cpu)

    def _round(self) -> None:
        """As in Gymnasium's default mode, the reset after an episode's end takes the place of a step."""
        ended = self._ended
        for index, (step, action) in enumerate(zip(self._steps, next(self._actions), strict=False)):
            if ended[index]:
                self._envs[index].reset()
                ended[index] = False
            else:
                result = step(action)
                if result[2] or result[3]:
                    ended[index] = True

    def _barrier(self, late: bool) -> bool:
        counters = self._counters
        reached = self._reached = self._reached + 2
        counters[self._own] = reached + (late and self._own == 0)
        for other in self._others:
            while counters[other] < reached:
                os.sched_yield()
        return counters[0] == reached + 1
