"""shmvec with its default arguments against its speed targets, measured as `shmvec bench` measures.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import statistics
from dataclasses import asdict

from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS
from shmvec.bench.lineup import Outcome, describe_machine, installed_versions, run_lineup
from shmvec.bench.measure import ROUNDS, SLICE_SECONDS, Spread, figure
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.bench_view import latency
from shmvec.cli.report import progress

# Each ratio: whose speed, over whose.
RATIOS = {
    "times AsyncVectorEnv": ("shmvec", "async"),
    "times SyncVectorEnv": ("shmvec", "sync"),
    # It judges the transport, whose faults acceleration would hide.
    "share of the lockstep ceiling": ("shmvec_plain", "lockstep_ceiling"),
    "ShmVecEnv, times SubprocVecEnv": ("shmvec_sb3", "sb3_subproc"),
}
# By workload and baseline, for two cores. The floor must always hold; the goal stands above it.
FLOORS = {
    "null": {"async": 20},
    "image": {"async": 20},
    "cartpole": {"async": 10, "sync": 1.4, "sb3_subproc": 10},
    "cheetah": {"async": 4, "sync": 1.6, "sb3_subproc": 4},
    "pong": {"lockstep_ceiling": 0.90},
}
GOALS = {
    "null": {"async": 35, "sync": 1.3},
    "image": {"async": 30, "sync": 1.6},
    "cartpole": {"async": 12, "lockstep_ceiling": 0.92},
    "cheetah": {"lockstep_ceiling": 0.90},
    "pong": {"lockstep_ceiling": 0.95},
}


def judge(workload: str, ratio: str, runs: list[Outcome]) -> dict:
    """The median of the runs' medians against the targets, with the quartiles of all their rounds."""
    subject, baseline = RATIOS[ratio]
    rounds = [run.results.ratios(subject, baseline) for run in runs]
    medians = [statistics.median(ratios) for ratios in rounds]
    pooled = Spread.of(value for ratios in rounds for value in ratios)
    median = statistics.median(medians)
    targets = {
        kind: {"target": target, "met": median >= target}
        for kind, table in (("floor", FLOORS), ("goal", GOALS))
        if (target := table.get(workload, {}).get(baseline))
    }
    return asdict(pooled) | {"median": median, "runs": medians, "targets": targets}


def measure(workload: str, ratios: list[str], args: argparse.Namespace) -> dict:
    names = {name for ratio in ratios for name in RATIOS[ratio]} | {"shmvec"}
    runs = []
    with progress(workload, args.runs * args.rounds * len(names)) as advance:
        for _ in range(args.runs):  # Each starts fresh processes.
            fns = WORKLOADS[workload].fns
            runs.append(run_lineup(fns, names, rounds=args.rounds, seconds=args.slice, on_slice=advance))
            for name, why in runs[-1].failures.items():
                raise SystemExit(f"{workload}: {name} failed: {why}")
    median = statistics.median
    return {
        "ratios": {ratio: judge(workload, ratio, runs) for ratio in ratios},
        "steps_per_second": {
            name: median(run.results.rate(name).median for run in runs) for name in runs[0].results.slices
        },
        "p50_seconds": median(run.results.latency("shmvec", 0.5) for run in runs),
        "time_split": {part: median(run.time_split[part] for run in runs) for part in runs[0].time_split},
    }


def tables(data: dict) -> str:
    def against(target):
        return f"{target['target']:g} {verdict(target['met'])}" if target else ""

    workloads = data["workloads"]
    ratios = [
        [
            name,
            ratio,
            Spread(row["median"], row["low"], row["high"]),
            " ".join(map(figure, row["runs"])),
            *(against(row["targets"].get(kind)) for kind in ("floor", "goal")),
        ]
        for name, result in workloads.items()
        for ratio, row in result["ratios"].items()
    ]
    speeds = [
        [
            name,
            *map(figure, result["steps_per_second"].values()),
            latency(result["p50_seconds"]),
            ", ".join(f"{part} {share:.0%}" for part, share in result["time_split"].items()),
        ]
        for name, result in workloads.items()
    ]
    contenders = next(iter(workloads.values()))["steps_per_second"]
    return "\n\n".join(
        [
            hardware(data["machine"]),
            markdown(["workload", "ratio", "median (quartiles)", "each run", "floor", "goal"], ratios),
            markdown(["steps/s", *contenders, "shmvec's p50", "shmvec's time"], speeds),
        ]
    )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    add("--runs", type=whole_number(1), default=3, help="default: %(default)s")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="in each run (default: %(default)s)")
    add("--slice", type=duration, default=SLICE_SECONDS, metavar="S", help="seconds a turn (default: 0.2)")
    baselines = [baseline for _, baseline in RATIOS.values()]
    add("--against", nargs="+", choices=baselines, default=baselines[:3], help="default: all but SB3's")
    add("--json", action="store_true")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is named {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")

    ratios = [ratio for ratio, (_, baseline) in RATIOS.items() if baseline in args.against]
    results = {name: measure(name, ratios, args) for name in args.workloads or WORKLOADS}
    data = {
        "format": "shmvec-targets",
        "version": 1,
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy", "mujoco", "ale-py"]),
        "workloads": results,
    }
    print(json.dumps(data, indent=2) if args.json else tables(data))
    rows = [row for result in results.values() for row in result["ratios"].values()]
    return int(not all(target["met"] for row in rows for target in row["targets"].values()))


if __name__ == "__main__":
    raise SystemExit(main())
