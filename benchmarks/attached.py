"""A trainer attached to `shmvec serve` against one that owns its pool, with default arguments on both.

The exit status is 1 if the target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec.bench.contenders import VectorContender, shm_vector_env
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Results, Spread, figure, interleave
from shmvec.cli.arguments import duration, whole_number
from shmvec.server.folder import VARIABLE

TARGET = 0.95
# The server finds its factory by name, in this module.
cartpole, image = WORKLOADS["cartpole"].make, WORKLOADS["image"].make
NAMES = ("cartpole", "image")


@contextlib.contextmanager
def attached(workload: str) -> Iterator[VectorContender]:
    command = [sys.executable, "-m", "shmvec", "serve", f"benchmarks.attached:{workload}", "--name", workload]
    command += ["--num-envs", str(WORKLOADS[workload].num_envs)]
    with subprocess.Popen(command, cwd=Path(__file__).parent.parent, stderr=subprocess.DEVNULL) as server:
        try:
            with shmvec.connect(workload, wait=30) as envs:
                yield VectorContender(envs)
        finally:
            server.terminate()


def run_once(workload: str, args: argparse.Namespace) -> Results:
    with attached(workload) as served, shm_vector_env(WORKLOADS[workload].fns) as owned:
        return interleave({"attached": served, "owned": owned}, rounds=args.rounds, seconds=args.slice)


def measure(workload: str, args: argparse.Namespace) -> tuple[list[object], bool]:
    """Its row of the table: the median of the runs' medians, with the quartiles of all their rounds."""
    runs = [run_once(workload, args) for _ in range(args.runs)]  # Each starts fresh processes.
    medians = [run.ratio("attached", "owned").median for run in runs]
    pooled = Spread.of(ratio for run in runs for ratio in run.ratios("attached", "owned"))
    ratio = Spread(statistics.median(medians), pooled.low, pooled.high)
    rates = [statistics.median(run.rate(name).median for run in runs) for name in ("attached", "owned")]
    met = ratio.median >= TARGET
    each = " ".join(map(figure, medians))
    return [workload, *map(figure, rates), ratio, each, f"{TARGET:g} {verdict(met)}"], met


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", choices=NAMES, help="default: both")
    add("--runs", type=whole_number(1), default=3, help="default: %(default)s")
    add("--rounds", type=whole_number(1), default=21, help="in each run (default: %(default)s)")
    add("--slice", type=duration, default=0.1, metavar="S", help="seconds a turn (default: %(default)s)")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as sockets:
        os.environ[VARIABLE] = sockets  # Apart from the user's own servers.
        rows, met = zip(*(measure(name, args) for name in ([args.only] if args.only else NAMES)), strict=True)
    headings = ["workload", "attached steps/s", "owned steps/s", "ratio (quartiles)", "each run", "target"]
    print(hardware(describe_machine()), markdown(headings, rows), sep="\n\n")
    return int(not all(met))


if __name__ == "__main__":
    raise SystemExit(main())
