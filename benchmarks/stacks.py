"""Wrapped envs with and without acceleration, against bare loops over the same stacks as they were built.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util

from benchmarks import peers
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import STACKS
from shmvec.bench.ceiling import ceilings
from shmvec.bench.contenders import shm_vector_env
from shmvec.bench.host import Host, HostGroup
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, SLICE_SECONDS, Results, figure, interleave
from shmvec.cli.arguments import duration, whole_number
from shmvec.ipc import linux

CEILING, ENVPOOL = "lockstep ceiling", "EnvPool, lockstep"
# With default arguments, times the speed of each baseline.
TARGETS = {
    "pendulum-stack": {CEILING: 2.5},
    "cheetah-stack": {CEILING: 1.9},
    "hopper-stack": {CEILING: 1.5},
    "breakout-stack": {CEILING: 1.3},
    "pong84": {CEILING: 1.15},
    "cheetah": {CEILING: 1.05, ENVPOOL: 1.0},
}
HEADINGS = "workload", "baseline", "its steps/s", "accelerate=False", "default", "steps/s", "target"


def measure(name: str, rounds: int, seconds: float) -> Results:
    fns = STACKS[name].fns
    with HostGroup() as group, contextlib.ExitStack() as stack:
        entries = {
            "default": Host(group).open(shm_vector_env, fns),
            "plain": Host(group).open(shm_vector_env, fns, accelerate=False),
        }
        if ENVPOOL in TARGETS[name] and importlib.util.find_spec("envpool"):
            sizes = {"num_envs": len(fns), "batch_size": len(fns), "num_threads": linux.usable_cores()}
            entries[ENVPOOL] = Host(group).open(peers.envpool, "HalfCheetah-v5", **sizes)
        entries[CEILING] = stack.enter_context(ceilings(fns))["lockstep_ceiling"]
        return interleave(entries, rounds=rounds, seconds=seconds)


def judge(name: str, results: Results) -> tuple[list[list[object]], bool]:
    """The table's rows for a workload, and whether it has met every target whose baseline is installed."""
    rows, all_met = [], True
    for baseline, target in TARGETS[name].items():
        if baseline not in results.slices:
            rows.append([name, baseline, "not installed", "", "", "", f"{target:g}"])
            continue
        plain, default = (results.ratio(subject, baseline) for subject in ("plain", "default"))
        theirs, ours = (figure(results.rate(subject).median) for subject in (baseline, "default"))
        all_met &= (met := default.median >= target)
        rows.append([name, baseline, theirs, plain, default, ours, f"{target:g} {verdict(met)}"])
    return rows, all_met


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", action="extend", choices=STACKS, metavar="NAME", help=", ".join(STACKS))
    add("--rounds", type=whole_number(1), default=2 * ROUNDS - 1, help="default: %(default)s")
    add("--slice", type=duration, default=SLICE_SECONDS, metavar="S", help="seconds a turn (default: 0.2)")
    args = parser.parse_args(argv)

    judged = [judge(name, measure(name, args.rounds, args.slice)) for name in args.only or STACKS]
    print(hardware(describe_machine()))
    print("Times the baseline's speed: the median of the rounds, and their quartiles.", end="\n\n")
    print(markdown(HEADINGS, [row for rows, _ in judged for row in rows]))
    return int(not all(met for _, met in judged))


if __name__ == "__main__":
    raise SystemExit(main())
