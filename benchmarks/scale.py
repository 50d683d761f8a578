"""The parent's cost per step against the number of workers and of envs, and what that means for 64 cores.

The cost is the parent's CPU time in `step_async` and `step_wait`, with a sleep between them in which the
workers finish. So it holds no waiting, and it does not matter that workers outnumber the cores. It errs on
the high side: every worker has to be woken, and the parent's caches are cold.
"""

from __future__ import annotations

import argparse
import statistics
import time
from dataclasses import dataclass

import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown
from benchmarks.workloads import WORKLOADS
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Spread, figure
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.report import progress
from shmvec.ipc import linux

WORKER_BYTES = 60 << 20
CORES = 64


@dataclass(frozen=True)
class Point:
    workers: int
    envs: int
    start_seconds: float
    send: Spread  #: Microseconds of the parent's CPU time, like the next.
    receive: Spread

    @property
    def cost(self) -> float:
        return self.send.median + self.receive.median


def measure(workers: int, count: int, seconds: float) -> Point:
    began = time.perf_counter()
    with shmvec.ShmVectorEnv([WORKLOADS["null"].make] * count, num_workers=workers) as envs:
        envs.reset()
        start_seconds, actions, whole = time.perf_counter() - began, np.zeros(count, np.int64), []
        for _ in range(7):
            began = time.perf_counter()
            envs.step(actions)
            whole.append(time.perf_counter() - began)
        pause = 2 * statistics.median(whole) + 1e-3

        sends, receives, clock, end = [], [], time.thread_time, time.perf_counter() + seconds
        while len(sends) < 11 or time.perf_counter() < end:
            began = clock()
            envs.step_async(actions)
            sends.append(1e6 * (clock() - began))
            time.sleep(pause)
            began = clock()
            _held = envs.step_wait()
            receives.append(1e6 * (clock() - began))
    return Point(workers, count, start_seconds, Spread.of(sends), Spread.of(receives))


def fit(points: list[Point]) -> np.ndarray | None:
    """Microseconds a step, a worker and an env, by relative error; None unless the points settle all."""
    terms = np.array([[1, point.workers, point.envs] for point in points], float)
    costs = np.array([point.cost for point in points])
    model, _, rank, _ = np.linalg.lstsq(terms / costs[:, None], np.ones(len(points)))
    return model if rank == 3 else None


def sweep_table(points: list[Point], varied: str) -> str:
    """The last column stays level or falls while the cost is at most linear."""
    rows = []
    for before, point in zip([None, *points], points, strict=False):
        added = before and getattr(point, varied) - getattr(before, varied)
        slope = f"{(point.cost - before.cost) / added:.3g}" if added else ""
        figures = figure(point.start_seconds), point.send, point.receive, figure(point.cost)
        rows.append([point.workers, f"{point.envs:,}", *figures, slope])
    costs = "step_async, us", "step_wait, us", "both, us", f"us for each added {varied[:-1]}"
    return markdown(["workers", "envs", "start, s", *costs], rows)


def estimate(model: np.ndarray) -> str:
    rows = []
    for count in 256, 1024, 4096, 65_536:
        cost = model @ [1, CORES, count]
        rows.append([f"{count:,}", figure(cost), figure(1e6 * count / cost), figure(cost * CORES / count)])
    headings = ["envs", "parent, us a step", "most env steps/s", "saturates below, us an env step"]
    return (
        "Fit: {:.3g} us + {:.3g} us a worker + {:.3g} us an env. ".format(*model)
        + f"An estimate from it, not a measurement, for {CORES} workers on {CORES} cores. "
        + "The parent saturates where its cost a step exceeds that of one worker's envs.\n\n"
        + markdown(headings, rows)
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, counts = parser.add_argument, {"nargs": "*", "type": whole_number(2), "metavar": "N"}
    add("--workers", default=[2, 8, 32, 128], help="each with 256 envs (default: 2 8 32 128)", **counts)
    add("--envs", default=[64, 512, 4096, 16_384, 65_536], help="each with 2 workers", **counts)
    add("--seconds", type=duration, default=1.0, metavar="S", help="for each point (default: 1)")
    args = parser.parse_args(argv)
    most = max(args.workers, default=2)
    if most * WORKER_BYTES > linux.available_memory():
        parser.error(f"{most} workers need about {most * WORKER_BYTES >> 20:,} MiB; choose fewer --workers")

    shapes = {"workers": [(n, max(256, most)) for n in args.workers], "envs": [(2, n) for n in args.envs]}
    parts, points = [hardware(describe_machine())], []
    for varied, sweep in shapes.items():
        with progress(f"Varying the {varied}", len(sweep)) as advance:
            for workers, count in sweep:
                points.append(measure(workers, count, args.seconds))
                advance()
        if sweep:
            parts.append(sweep_table(points[-len(sweep) :], varied))
    if points and (model := fit(points)) is not None:
        parts.append(estimate(model))
    print("\n\n".join(parts))


if __name__ == "__main__":
    main()
