"""Measuring by interleaved slices.

A machine's speed drifts by tens of percent within minutes, so two figures taken one after the other say
little. Here all contenders stay alive and take turns in short slices, and a comparison is the median of the
ratios within each round.

    with make_a() as a, make_b() as b:
        results = interleave({"a": repeat(a.work, steps=16), "b": repeat(b.work, steps=16)})
    print(results.rate("a"), results.ratio("a", "b"))

Peers in other virtual environments import this module too, so it needs only psutil.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import psutil

ROUNDS = 11
SLICE_SECONDS = 0.2
# Long enough for workers that spin to fall asleep, and for steps still in flight to end.
PAUSE_SECONDS = 0.025


@dataclass(frozen=True)
class Slice:
    """One turn of one contender. `latencies` holds the seconds that each call took."""

    steps: float
    seconds: float
    cpu_seconds: float = 0.0
    latencies: Sequence[float] = ()

    @property
    def rate(self) -> float:
        return self.steps / self.seconds


# Works for about the given number of seconds, and says what it got done.
Contender = Callable[[float], Slice]


@dataclass(frozen=True)
class Spread:
    """A median, between its lower and upper quartile."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Spread:
        data = list(values)
        if len(data) == 1:
            return cls(data[0], data[0], data[0])
        low, median, high = statistics.quantiles(data, n=4, method="inclusive")
        return cls(median, low, high)

    def __str__(self) -> str:
        return f"{figure(self.median)} ({figure(self.low)} to {figure(self.high)})"


def figure(value: float) -> str:
    """A measured value with at least three digits and no exponent: 0.912, 12.3, 45,678."""
    decimals = sum(abs(value) < limit for limit in (100, 10, 1))
    return f"{value:,.{decimals}f}"


@dataclass(frozen=True)
class Results:
    """Each contender's slices, one for each round."""

    slices: dict[str, list[Slice]]

    def rate(self, name: str) -> Spread:
        """Steps per second."""
        return Spread.of(turn.rate for turn in self.slices[name])

    def ratios(self, name: str, baseline: str) -> list[float]:
        """How many times as fast as `baseline` it was, round by round."""
        return [a.rate / b.rate for a, b in zip(self.slices[name], self.slices[baseline], strict=True)]

    def ratio(self, name: str, baseline: str) -> Spread:
        return Spread.of(self.ratios(name, baseline))

    def latency(self, name: str, quantile: float) -> float | None:
        """Seconds for one call at a quantile from 0 to 1; None for a contender that times no calls."""
        calls = sorted(seconds for turn in self.slices[name] for seconds in turn.latencies)
        return calls[min(int(quantile * len(calls)), len(calls) - 1)] if calls else None

    def cores(self, name: str) -> float:
        """How many cores it kept busy, on average."""
        turns = self.slices[name]
        return sum(turn.cpu_seconds for turn in turns) / sum(turn.seconds for turn in turns)


def interleave(
    contenders: Mapping[str, Contender],
    *,
    rounds: int = ROUNDS,
    seconds: float = SLICE_SECONDS,
    on_slice: Callable[[], object] = lambda: None,
) -> Results:
    """Give each contender `rounds` turns of `seconds`, after a short turn that warms it up and is dropped.

    `on_slice` is called after each counted turn, while nothing is being timed.
    """
    order = list(contenders)
    for name in order:
        contenders[name](seconds / 2)
    slices: dict[str, list[Slice]] = {name: [] for name in order}
    for _ in range(rounds):
        for name in order:
            time.sleep(PAUSE_SECONDS)
            slices[name].append(contenders[name](seconds))
            on_slice()
        order.reverse()  # A steady drift then favours no place in the order.
    return Results(slices)


def repeat(
    call: Callable[[], object], steps: float, *, pids: Iterable[int] = (), warmup: int = 1
) -> Contender:
    """The contender that calls `call` again and again, and counts `steps` for each call.

    `pids` are the processes whose CPU time counts beside this one's. Each turn starts with `warmup` untimed
    calls: they wake the workers, and must use up any results that were made ahead between turns.
    """
    processes = [psutil.Process(pid) for pid in pids]

    def turn(seconds: float) -> Slice:
        for _ in range(warmup):
            call()
        clock, latencies = time.perf_counter, array("d")
        cpu_before = cpu_seconds(processes) + time.process_time()
        start = last = clock()
        while not latencies or last - start < seconds:
            _held = call()  # Like a trainer, hold each result until the next one has come.
            now = clock()
            latencies.append(now - last)
            last = now
        cpu = time.process_time() + cpu_seconds(processes) - cpu_before
        return Slice(steps * len(latencies), last - start, cpu, latencies)

    return turn


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    """User and system time so far, summed over those of the processes that still exist."""
    total = 0.0
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system
    return total
