"""What a pool costs apart from its speed: start-up, memory, growth, and CPU while idle.

The exit status is 1 if a limit is passed.
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

import shmvec
from benchmarks.install_peers import ROOT
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec.bench.contenders import VectorContender, action_batches
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import cpu_seconds, figure, interleave

CARTPOLE = WORKLOADS["cartpole"]
ABOUT_TEN = 11
# Run in a fresh interpreter each time, so that importing the engine counts.
START_UP = """
import time
import shmvec
from benchmarks.workloads import WORKLOADS

start = time.perf_counter()
with shmvec.ShmVectorEnv(WORKLOADS["cartpole"].fns) as envs:
    envs.reset(seed=0)
    print(time.perf_counter() - start)
"""


@dataclass(frozen=True)
class Reading:
    what: str
    value: float
    limit: float | None = None

    @property
    def met(self) -> bool:
        return self.limit is None or self.value < self.limit


def megabytes(pids, kind: str) -> list[float]:
    return [getattr(psutil.Process(pid).memory_full_info(), kind) / 1e6 for pid in pids]


def run(envs, calls: int) -> None:
    batches = itertools.cycle(action_batches(envs.single_action_space, envs.num_envs))
    for actions in itertools.islice(batches, calls):
        envs.step(actions)


def start_seconds(num_envs: int) -> float:
    start = time.perf_counter()
    with shmvec.ShmVectorEnv([CARTPOLE.make] * num_envs) as envs:
        envs.reset(seed=0)
        return time.perf_counter() - start


def startup() -> Iterator[Reading]:
    seconds = [float(subprocess.check_output([sys.executable, "-c", START_UP], cwd=ROOT)) for _ in range(5)]
    yield Reading("seconds until 64 CartPoles are reset (median of 5)", statistics.median(seconds), 1.5)


def memory() -> Iterator[Reading]:
    with shmvec.ShmVectorEnv(CARTPOLE.fns) as envs:
        envs.reset(seed=0)
        run(envs, 500)
        yield Reading("MB of a worker's own (USS)", max(megabytes(envs.worker_pids, "uss")), 60)
        yield Reading("MB with shared libraries (RSS)", max(megabytes(envs.worker_pids, "rss")))


def growth(fns, calls: int) -> float:
    """Megabytes that the parent and the workers gain in all, once they are warm."""
    with shmvec.ShmVectorEnv(fns) as envs:
        pids = [None, *envs.worker_pids]
        envs.reset(seed=0)
        run(envs, 1000)
        before = sum(megabytes(pids, "rss"))
        run(envs, calls)
        return sum(megabytes(pids, "rss")) - before


def flat() -> Iterator[Reading]:
    yield Reading("MB gained over a million CartPole steps", growth(CARTPOLE.fns, 10**6 // 64), 1)


def flat_calls() -> Iterator[Reading]:
    yield Reading("MB gained over a million calls of step", growth([WORKLOADS["null"].make] * 2, 10**6), 1)


def pool_megabytes(num_envs: int) -> float:
    """The workers' memory, and what the parent gains."""
    make, before = shmvec.ShmVectorEnv, megabytes([None], "uss")[0]
    with make([CARTPOLE.make] * num_envs) as envs:
        envs.reset(seed=0)
        run(envs, 10)
        return sum(megabytes([None, *envs.worker_pids], "uss")) - before


def scaling() -> Iterator[Reading]:
    for few, many in (64, 640), (640, 6400):
        suffix = f"{many} CartPoles over {few}"
        yield Reading(f"start-up time, {suffix}", start_seconds(many) / start_seconds(few), ABOUT_TEN)
        yield Reading(f"memory, {suffix}", pool_megabytes(many) / pool_megabytes(few), ABOUT_TEN)
        with (
            shmvec.ShmVectorEnv([CARTPOLE.make] * few) as small,
            shmvec.ShmVectorEnv([CARTPOLE.make] * many) as large,
        ):
            results = interleave({"few": VectorContender(small), "many": VectorContender(large)})
        yield Reading(f"step time, {suffix}", many / few * results.ratio("few", "many").median, ABOUT_TEN)


def idle() -> Iterator[Reading]:
    with shmvec.ShmVectorEnv(CARTPOLE.fns) as envs:
        workers = [psutil.Process(pid) for pid in envs.worker_pids]
        envs.reset(seed=0)
        run(envs, 100)
        before, parent_before = cpu_seconds(workers), time.process_time()
        time.sleep(2)
        yield Reading("CPU-seconds of all workers over 2 s idle", cpu_seconds(workers) - before, 0.02)
        yield Reading("CPU-seconds of the parent meanwhile", time.process_time() - parent_before)


CHECKS = {check.__name__: check for check in (startup, memory, flat, flat_calls, scaling, idle)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"default: all of {', '.join(CHECKS)}")
    names = parser.parse_args(argv).checks or CHECKS
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"no check is named {unknown[0]!r}; choose from {', '.join(CHECKS)}")
    readings = [reading for name in names for reading in CHECKS[name]()]
    rows = [[r.what, figure(r.value), f"{r.limit:g} {verdict(r.met)}" if r.limit else ""] for r in readings]
    print(hardware(describe_machine()), markdown(["", "measured", "limit"], rows), sep="\n\n")
    return int(not all(reading.met for reading in readings))


if __name__ == "__main__":
    raise SystemExit(main())
