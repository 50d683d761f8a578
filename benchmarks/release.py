"""This checkout against an earlier commit: stepping, starting, restarting and memory.

The two take turns, each in a process of its own. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Slice, Spread, figure, interleave
from shmvec.cli.arguments import duration, whole_number

ROOT = Path(__file__).parent.parent
STEPPED = "null", "image", "cartpole", "cheetah", "pong"
#: What is measured, its value at the earlier commit and now, and the target with whether that is met.
Row = tuple[str, object, object, str, bool]


@contextlib.contextmanager
def probe(tree: Path):
    """A function that runs one of `probe.py`'s in a new process, with the shmvec of that tree."""
    command = [sys.executable, "-P", str(ROOT / "benchmarks/probe.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(tree)}, **pipes) as process:

        def ask(*call):
            print(json.dumps(call), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask


def stepping(workload: str, trees: list[Path], args: argparse.Namespace) -> Iterator[Row]:
    """Over several pairs of processes, since a process's memory layout shifts its speed by some percent."""
    rates, ratios = ([], []), []
    for _ in range(args.runs):
        with probe(trees[0]) as before, probe(trees[1]) as now:
            turns = {
                name: lambda seconds, ask=ask: Slice(*ask("turn", workload, seconds))
                for name, ask in (("before", before), ("now", now))
            }
            results = interleave(turns, rounds=args.rounds, seconds=args.slice)
        ratios += results.ratios("now", "before")
        for name, each in zip(turns, rates, strict=True):
            each.append(results.rate(name).median)
    ratio = Spread.of(ratios)
    before, now = (figure(statistics.median(each)) for each in rates)
    yield f"steps/s, {workload}", before, f"{now}: {ratio} times", "0.98 times or more", ratio.median >= 0.98


def medians(trees: list[Path], runs: int, *calls: tuple) -> list[list[float]]:
    """For each tree, the median result of each call."""
    with probe(trees[0]) as before, probe(trees[1]) as now:
        rounds = [[[ask(*call) for call in calls] for ask in (before, now)] for _ in range(runs)]
    return [
        [statistics.median(each) for each in zip(*tree, strict=True)] for tree in zip(*rounds, strict=True)
    ]


def growth(what: str, unit: str, results: list[list[float]], limit: float) -> Row:
    before, now = (f"{figure(many)} / {figure(few)} {unit} = {figure(many / few)}" for few, many in results)
    return what, before, now, f"{limit:g} or less", results[1][1] / results[1][0] <= limit


def start(trees: list[Path], args: argparse.Namespace) -> Iterator[Row]:
    results = medians(trees, args.runs, ("start_seconds", 2), ("start_seconds", 32))
    yield growth("start of 64 CartPoles, 32 workers over 2", "s", results, 3)


def restart(trees: list[Path], args: argparse.Namespace) -> Iterator[Row]:
    (before,), (now,) = medians(trees, args.runs, ("restart_seconds",))
    yield (
        "seconds from a kill to the next step",
        figure(before),
        figure(now),
        "half or less",
        now <= before / 2,
    )


def memory(trees: list[Path], args: argparse.Namespace) -> Iterator[Row]:
    results = medians(trees, 1, ("sb3_megabytes", 2), ("sb3_megabytes", 16))
    yield growth("PSS under SB3's make_vec_env, 16 workers over 2", "MB", results, 2)


def dataset(trees: list[Path], args: argparse.Namespace) -> Iterator[Row]:
    results = medians(trees, 1, ("dataset_megabytes", 8), ("dataset_megabytes", 100_000_000))
    before, now = (full - empty for empty, full in results)
    yield "MB that one 100 MB array adds to 64 envs", figure(before), figure(now), "250 or less", now <= 250


CHECKS = {name: partial(stepping, name) for name in STEPPED}
CHECKS |= {check.__name__: check for check in (start, restart, memory, dataset)}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--checks", nargs="+", choices=CHECKS, default=list(CHECKS), metavar="CHECK", help="of: %(choices)s")
    add("--against", default="4ac5a20", metavar="COMMIT", help="default: %(default)s, which is release 0.1.0")
    add("--runs", type=whole_number(1), default=5, help="default: %(default)s")
    add("--rounds", type=whole_number(1), default=11, help="of stepping, in each run (default: %(default)s)")
    add("--slice", type=duration, default=0.2, metavar="S", help="seconds a turn (default: %(default)s)")
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", "--end-of-options", args.against], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = [Path(folder), ROOT]
        for tree in trees:  # As they would be once installed.
            for package in "shmvec", "benchmarks":
                compileall.compile_dir(tree / package, quiet=1)
        rows = [row for name in args.checks for row in CHECKS[name](trees, args)]
    print(hardware(describe_machine()), end="\n\n")
    print(
        markdown(
            ["", args.against, "now", "target"], [[*row[:3], f"{row[3]}: {verdict(row[4])}"] for row in rows]
        )
    )
    return int(not all(row[4] for row in rows))


if __name__ == "__main__":
    raise SystemExit(main())
