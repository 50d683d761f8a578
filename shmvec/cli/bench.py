"""`shmvec bench ENV`: sizes the measurement to the env and the machine, runs it and reports."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from shmvec.cli import bench_view
from shmvec.cli.arguments import duration, output_file, whole_number
from shmvec.cli.lineup import LABELS, SB3, describe_machine, installed_versions, run_lineup, summary
from shmvec.cli.loading import ENV_HELP, load_gymnasium_factory
from shmvec.cli.measure import PAUSE_SECONDS, ROUNDS, SLICE_SECONDS
from shmvec.cli.report import Report, progress
from shmvec.cli.sizing import EnvCost, other_load, probe
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

FORMAT_VERSION = 1

_START_SECONDS = 5.0  # What building all contenders' envs may take by default.
_TORCH_BYTES = 400 << 20
_PROCESS_PER_ENV = ("sb3_subproc", "async")
_MOST_PROCESSES = 512


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("env", metavar="ENV", help=ENV_HELP)
    add("--num-envs", type=whole_number(1), metavar="N", help="default: 64, or fewer if they are costly")
    add("--workers", type=whole_number(0), metavar="N", help="shmvec's workers (default: one per core)")
    add("--seconds", type=duration, default=14.0, metavar="S", help="time to measure for (default: 14)")
    add("--no-sb3", action="store_true", help="leave Stable-Baselines3 out although it is installed")
    add("--plot", type=_plot_file, metavar="FILE", help="draw the result to a .png, .svg or .pdf file")
    add("--trace", type=output_file, metavar="FILE", help="write a timeline of the workers, for Perfetto")


def run(args: argparse.Namespace) -> Report:
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ShmvecError("--plot needs matplotlib, which is the `plot` extra: pip install matplotlib")
    fn = load_gymnasium_factory(args.env)
    with_sb3 = not args.no_sb3 and importlib.util.find_spec("stable_baselines3") is not None
    cost = probe(fn)
    plan = make_plan(
        cost,
        [name for name in LABELS if with_sb3 or name not in SB3],
        num_envs=args.num_envs,
        workers=args.workers,
        seconds=args.seconds,
        cores=linux.usable_cores(),
        memory=linux.available_memory() // 2,
    )
    load = other_load()
    with progress(f"Measuring {plan.num_envs} x {args.env}", plan.rounds * len(plan.names)) as advance:
        outcome = run_lineup(
            [fn] * plan.num_envs,
            plan.names,
            num_workers=plan.workers,
            rounds=plan.rounds,
            seconds=plan.slice_seconds,
            timeout=120 + 20 * plan.num_envs * (cost.start_seconds + cost.step_seconds),
            quiet=False,
            trace=args.trace,
            on_slice=advance,
        )
    measured = {name: summary(outcome.results, name) for name in outcome.results.slices}
    data = {
        "format": "shmvec-bench",
        "version": FORMAT_VERSION,
        "env": args.env,
        "num_envs": plan.num_envs,
        "workers": plan.workers,
        "rounds": plan.rounds,
        "slice_seconds": plan.slice_seconds,
        "contenders": measured,
        "absent": plan.skipped | {name: f"failed: {why}" for name, why in outcome.failures.items()},
        "time_split": outcome.time_split,
        "in_process_is_faster": "sync" in measured and measured["sync"]["shmvec_ratio"]["median"] < 1,
        "other_load": load,
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy", *["stable-baselines3"] * with_sb3]),
    }
    if args.plot:
        bench_view.plot(data, args.plot)
    return Report(data, bench_view.describe(data))


@dataclass(frozen=True)
class Plan:
    num_envs: int
    workers: int
    names: list[str]
    skipped: dict[str, str]
    rounds: int
    slice_seconds: float


def make_plan(
    cost: EnvCost,
    names: list[str],
    *,
    num_envs: int | None,
    workers: int | None,
    seconds: float,
    cores: int,
    memory: int,
) -> Plan:
    """Fit the measurement into `seconds` and `memory` bytes. Each contender has its own copy of the envs."""

    def needs(count: int, chosen: Collection[str]) -> int:
        copies = len(set(chosen) - {"free_ceiling"})
        pools = len({"shmvec", "shmvec_sb3"} & set(chosen))
        processes = copies + min(count, cores) + pools * min(count, cores if workers is None else workers)
        forks = count * len(set(_PROCESS_PER_ENV) & set(chosen))
        return cost.memory(count * copies, processes, forks) + _TORCH_BYTES * bool(set(SB3) & set(chosen))

    def round_seconds(count: int) -> float:
        """At worst: each turn is a warm-up call and a timed one, and some contenders are serial."""
        return 2 * count * cost.step_seconds * len(names)

    def affordable(count: int) -> bool:
        # The SB3 contenders build their envs one after another, and so set the pace on a large machine.
        start_seconds = count * cost.start_seconds * max(len(names) / cores, 2)
        in_time = start_seconds <= _START_SECONDS and ROUNDS * round_seconds(count) <= seconds
        return in_time and needs(count, names) <= memory

    if num_envs is None:
        unit = workers or cores  # An even split.
        most = max(64 // unit, 2 if workers is None else 1) * unit
        num_envs = next(filter(affordable, range(most, 0, -unit)), workers or min(cores, 2))
    if workers is not None and workers > num_envs:
        raise ShmvecError(f"--workers {workers} is more than the {num_envs} envs; each worker needs an env")

    skipped = {}
    if num_envs > _MOST_PROCESSES:
        skipped = dict.fromkeys(_PROCESS_PER_ENV, f"skipped: it would start {num_envs} processes")
    for group in ("sb3_subproc",), SB3, ("async",), ("lockstep_ceiling", "free_ceiling"):
        if needs(num_envs, set(names) - set(skipped)) > memory:
            skipped = dict.fromkeys(group, "skipped: too little memory; try a smaller --num-envs") | skipped
    kept = [name for name in names if name not in skipped]
    if (needed := needs(num_envs, kept)) > memory:
        raise ShmvecError(
            f"measuring {num_envs} envs needs about {needed / 2**30:.1f} GiB, and the limit is half of the "
            f"free memory, {memory / 2**30:.1f} GiB; use a smaller --num-envs"
        )

    turns = seconds / len(kept)
    rounds = max(ROUNDS, int(turns / (SLICE_SECONDS + PAUSE_SECONDS)))
    rounds = max(3, min(rounds, int(seconds / round_seconds(num_envs)), int(turns / (2 * PAUSE_SECONDS))))
    return Plan(
        num_envs=num_envs,
        workers=min(cores, num_envs) if workers is None else workers,
        names=kept,
        skipped={name: why for name, why in skipped.items() if name in names},
        rounds=rounds,
        slice_seconds=max(turns / rounds - PAUSE_SECONDS, PAUSE_SECONDS),
    )


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .png, .svg or .pdf, got {text!r}")
    return output_file(text)
