"""`shmvec bench ENV`: measures shmvec beside the usual alternatives, and reports."""

from __future__ import annotations

import argparse
import importlib.util
from dataclasses import asdict
from pathlib import Path

from shmvec.bench.kinds import EMBODIED, PETTINGZOO, first
from shmvec.bench.lineup import LABELS, SB3, describe_machine, installed_versions, run_lineup, summary
from shmvec.bench.plan import make_plan
from shmvec.bench.profile import profile
from shmvec.bench.sizing import is_busy, other_load, probe
from shmvec.cli import bench_view
from shmvec.cli.arguments import BadUsage, duration, output_file, whole_number
from shmvec.cli.loading import NamedEnvs, add_env_arguments, env_keys, run_on_envs
from shmvec.cli.report import Report, progress
from shmvec.envs.block import BlockFactory
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

FORMAT_VERSION = 1

_EPILOG = """\
The columns of the report:
  steps/s     env steps: N for each vector step, whatever the frame skip
  ratio       shmvec's speed over that row's: the median over the rounds
  quartiles   the spread of that ratio
  p50, p99    the time of one step of all envs
  cores       CPU time over wall time, of the caller and its workers together

The columns of the profile:
  calls       how often the layer's step runs in one step of the whole env
  plain       its time in one such step with accelerate=False, without the
              layers beneath it
  in shmvec   the same by default; accelerated layers are marked
  share       of the total in shmvec
The row for resets spreads their time over an episode's steps, and is left out
if no episode ended.

Every contender holds its own copy of the envs, and all are alive at once. They
may take half of the free memory. Those that would not fit, or would start over
512 processes, are shown as skipped. One that crashes or hangs is shown as
failed, and the others go on.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_env_arguments(parser)
    add = parser.add_argument
    count = whole_number(1)
    add("--num-envs", type=count, metavar="N", help="default: 64 or 2 a core, or fewer if they are costly")
    add("--workers", type=whole_number(0), metavar="N", help="0 steps in-process (default: one per core)")
    add("--seconds", type=duration, default=14.0, metavar="S", help="to measure, once started (default: 14)")
    add("--no-sb3", action="store_true", help="leave Stable-Baselines3 out although it is installed")
    add(
        "--profile",
        action="store_true",
        help="also show what each layer of the env costs, and its resets; it adds a quarter of --seconds",
    )
    add(
        "--plot",
        type=_plot_file,
        metavar="FILE",
        help="draw a bar chart to a .png, .svg or .pdf file; it needs the `plot` extra",
    )
    add(
        "--trace",
        type=output_file,
        metavar="FILE",
        help="write a timeline of the workers for Perfetto, from one more turn that affects no figure",
    )


def run(args: argparse.Namespace) -> Report:
    if args.plot and not importlib.util.find_spec("matplotlib"):
        raise ShmvecError("--plot needs matplotlib, which is the `plot` extra: pip install matplotlib")
    return run_on_envs(args, _bench)


def _bench(args: argparse.Namespace, envs: NamedEnvs) -> Report:
    fn, num_envs = envs.factories[0], envs.count(args.num_envs)
    if num_envs and (args.workers or 0) > num_envs:
        raise BadUsage(f"--workers {args.workers} is more than the {num_envs} envs; each needs an env")
    cost = probe(fn)
    traits = cost.traits
    with_sb3 = not (args.no_sb3 or traits.kind in (PETTINGZOO, EMBODIED))
    with_sb3 = with_sb3 and importlib.util.find_spec("stable_baselines3") is not None
    left_out = [*(() if with_sb3 else SB3), *(() if cost.accelerated else ["shmvec_plain"])]
    plan = make_plan(
        cost,
        [name for name in LABELS if name not in left_out],
        num_envs=num_envs,
        workers=args.workers,
        seconds=args.seconds,
        cores=linux.usable_cores(),
        memory=linux.available_memory() // 2,
    )
    load, timeout = other_load(), 120 + 20 * plan.num_envs * (cost.start_seconds + cost.step_seconds)
    # A pool steps compiled and batched envs together, and so not by their layers.
    layered = args.profile and not isinstance(fn, BlockFactory)
    layers = asdict(profile(traits.for_loops([fn])[0], args.seconds / 4, timeout)) if layered else None
    with progress(f"Measuring {plan.num_envs} x {args.env}", plan.rounds * len(plan.names)) as advance:
        outcome = run_lineup(
            first(envs.factories, plan.num_envs),
            plan.names,
            traits=traits,
            num_workers=plan.workers,
            rounds=plan.rounds,
            seconds=plan.slice_seconds,
            timeout=timeout,
            quiet=False,
            trace=args.trace,
            on_slice=advance,
        )
    measured = {name: summary(outcome.results, name) for name in outcome.results.slices}
    data = {
        "format": "shmvec-bench",
        "version": FORMAT_VERSION,
        **env_keys(args),
        **asdict(traits),
        "num_envs": plan.num_envs,
        "workers": plan.workers,
        "rounds": plan.rounds,
        "slice_seconds": plan.slice_seconds,
        "contenders": measured,
        "absent": plan.skipped | {name: f"failed: {why}" for name, why in outcome.failures.items()},
        "time_split": outcome.time_split,
        "in_process_is_faster": "sync" in measured and measured["sync"]["shmvec_ratio"]["median"] < 1,
        "accelerated": outcome.accelerated,
        "other_load": load,
        "other_load_during": outcome.other_load,
        "machine_is_busy": is_busy(outcome.other_load),
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy", *["stable-baselines3"] * with_sb3]),
    }
    if args.profile:
        data["profile"] = layers
    if args.plot:
        bench_view.plot(data, args.plot)
    return Report(data, bench_view.describe(data))


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"expected a name that ends in .png, .svg or .pdf, got {text!r}")
    return output_file(text)
