"""Kills, stops and interrupts each class that owns workers, and compares its results with a serial model.

The seed fixes which faults come and after what pauses; where each one hits is up to the scheduler. A line of
JSON is printed for each subject, and one for the total. The exit status is 1 after a hang, a lost or wrong
row, or a leak. The run takes SIGINT as one of its faults, so end it with SIGTERM or SIGQUIT.
"""

from __future__ import annotations

import argparse
import gc
import json
import logging
import os
import time
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.chaos import collectors, faults, vector
from benchmarks.chaos.model import require
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.report import progress

SUBJECTS = {
    "pool": vector.Lockstep,
    "pool-many-workers": vector.ManyWorkers,
    "pool-subsets": vector.Subsets,
    "pool-first-ready": vector.FirstReady,
    "pool-failing-envs": vector.FailingEnvs,
    "pool-restart-env": vector.RebuiltEnvs,
    "served": vector.Served,
    "vector-env": vector.Gymnasium,
    "sb3": vector.StableBaselines,
    "plain": vector.Plain,
    "multi-agent": vector.MultiAgent,
    "driver": collectors.Transitions,
    "rollouts": collectors.Rollouts,
    "rollouts-groups": collectors.GroupedRollouts,
    "sampler": collectors.Episodes,
    "evaluator": collectors.Evaluations,
    "worker-set": collectors.Fragments,
}


def holdings() -> set[str]:
    """This process's descriptors, shared mappings and descendants, and shmvec's names in /dev/shm."""
    gc.collect()
    held = {
        f"{link.name}: {os.readlink(link)}" for link in Path("/proc/self/fd").iterdir() if link.is_symlink()
    }
    held |= {
        line
        for line in Path("/proc/self/maps").read_text().splitlines()
        if "/dev/shm/" in line or "memfd:" in line
    }
    held |= {f"process {child.pid}" for child in psutil.Process().children(recursive=True)}
    return held | {name for name in os.listdir("/dev/shm") if "shmvec" in name}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=whole_number(1), default=1000, help="in all, split evenly (default: %(default)s)")
    add("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), metavar="NAME", help="of: %(choices)s")
    add("--seed", type=whole_number(0), default=0)
    add("--step-timeout", type=duration, default=0.3, metavar="S", help="ends a stop (default: %(default)s)")
    add("--start-method", help="where a class takes one (default: clean interpreters)")
    args = parser.parse_args(argv)
    if args.faults < len(args.only):
        parser.error(f"--faults must be at least {len(args.only)}, one for each subject")
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    options = {"step_timeout": args.step_timeout, "start_method": args.start_method}
    total, began = Counter(), time.monotonic()
    for index, name in enumerate(args.only):
        share, before, start = len(range(index, args.faults, len(args.only))), holdings(), time.monotonic()
        with progress(name, share) as advance:
            counts = faults.run(SUBJECTS[name], share, f"{args.seed} {name}", options, advance)
        if leaked := holdings() - before:
            time.sleep(2)  # Another program's pool has names in /dev/shm while its workers start.
            leaked &= holdings()
        require(not leaked, f"{name} left behind", leaked)
        report(name, share, counts, start)
        total += counts
    report("total", args.faults, total, began)


def report(name: str, count: int, counts: Counter[str], start: float) -> None:
    seconds = round(time.monotonic() - start, 1)
    print(json.dumps({"subject": name, "faults": count, **counts, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
