"""Kills, stops and interrupts each class that owns workers, and compares its results with a serial model.

The seed fixes which faults come and after what pauses; where each one hits is up to the scheduler. A line of
JSON is printed for each subject that passes, and one for their total if there are several. The exit status is
1 after a hang, a lost or wrong row, or a leak. SIGINT is one of the faults, so end a run with Ctrl-\\.
"""

from __future__ import annotations

import argparse
import gc
import itertools
import json
import logging
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from benchmarks.chaos import collectors, faults, states, vector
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
    "pool-states": states.Branching,
    "served": vector.Served,
    "leased": vector.Leased,
    "vector-env": vector.Gymnasium,
    "sb3": vector.StableBaselines,
    "plain": vector.Plain,
    "multi-agent": vector.MultiAgent,
    "driver": collectors.Transitions,
    "rollouts": collectors.Rollouts,
    "rollouts-groups": collectors.GroupedRollouts,
    "rollouts-ready": collectors.ReadyRollouts,
    "rollouts-in-workers": collectors.WorkerRollouts,
    "rollouts-async": collectors.BackgroundRollouts,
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


def run_one(args: argparse.Namespace) -> dict:
    """Run the only subject in this process."""
    logging.getLogger("shmvec").setLevel(logging.ERROR)
    (name,), before, start = args.only, holdings(), time.monotonic()
    options = {"step_timeout": args.step_timeout, "start_method": args.start_method}
    with progress(name, args.faults) as advance:
        counts = faults.run(SUBJECTS[name], args.faults, f"{args.seed} {name}", options, advance)
    seconds = round(time.monotonic() - start, 1)
    if leaked := holdings() - before:
        time.sleep(2)  # Another program's pool has names in /dev/shm while its workers start.
        leaked &= holdings()
    require(not leaked, f"{name} left behind", leaked)
    return {"subject": name, "faults": args.faults, **counts, "seconds": seconds}


def run_each(args: argparse.Namespace) -> int:
    """Run each subject in a process of its own. Recovery is mostly waiting, so several run at once."""
    command = [
        sys.executable,
        "-m",
        __package__,
        f"--seed={args.seed}",
        f"--step-timeout={args.step_timeout}",
    ]
    command += [f"--start-method={args.start_method}"] * bool(args.start_method)

    def run(index: int, name: str) -> subprocess.CompletedProcess[str]:
        share = len(range(index, args.faults, len(args.only)))
        arguments = [*command, f"--only={name}", f"--faults={share}"]
        return subprocess.run(arguments, capture_output=True, text=True, check=False)

    total, failed, start = Counter(), [], time.monotonic()
    with ThreadPoolExecutor(args.jobs) as threads:
        for name, done in zip(args.only, threads.map(run, itertools.count(), args.only), strict=True):
            if done.returncode:
                failed.append(name)
                print(done.stderr, file=sys.stderr)
            else:
                print(done.stdout, end="", flush=True)
                total.update(
                    {key: value for key, value in json.loads(done.stdout).items() if key != "subject"}
                )
    print(
        json.dumps(
            {"subject": "total", **total, "seconds": round(time.monotonic() - start), "failed": failed}
        )
    )
    return int(bool(failed))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chaos", description=__doc__)
    add = parser.add_argument
    add("--faults", type=whole_number(1), default=1000, help="in all, split evenly (default: %(default)s)")
    add("--only", nargs="+", choices=SUBJECTS, default=list(SUBJECTS), metavar="NAME", help="of: %(choices)s")
    add("--jobs", type=whole_number(1), default=4, help="subjects at a time (default: %(default)s)")
    add("--seed", type=whole_number(0), default=0)
    add("--step-timeout", type=duration, default=0.3, metavar="S", help="ends a stop (default: %(default)s)")
    add("--start-method", help="where a class takes one (default: clean interpreters)")
    args = parser.parse_args(argv)
    if args.faults < len(args.only):
        parser.error(f"--faults must be at least {len(args.only)}, one for each subject")
    if len(args.only) > 1:
        return run_each(args)
    print(json.dumps(run_one(args)))
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
