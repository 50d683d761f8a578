"""`shmvec tune ENV`: finds the env count, worker count and batch size, and prints the code for them."""

from __future__ import annotations

import argparse
import functools
import time
from dataclasses import asdict
from typing import Any

from shmvec.bench.lineup import describe_machine, installed_versions
from shmvec.bench.search import Setting
from shmvec.bench.sizing import is_busy, probe
from shmvec.bench.tuning import tune
from shmvec.cli.arguments import BadUsage, duration, whole_number
from shmvec.cli.loading import NamedEnvs, add_env_arguments, env_keys, run_on_envs
from shmvec.cli.report import Report, progress
from shmvec.cli.snippet import code
from shmvec.cli.tune_view import describe
from shmvec.workers.protocol import MOST_SLOTS

FORMAT_VERSION = 1
SECONDS = 45.0

_EPILOG = """\
It tries --max-envs envs, half as many, and so on. Worker counts are 0, and the
core count times or over a power of two. A batch is all the envs, or a half, a
quarter or an eighth of them.

The search starts from a guess, races the neighbours of the fastest setting so
far against it, and ends with a longer final. Of the settings within 3% of the
fastest it chooses the simplest: lockstep first, then fewer workers, then fewer
envs. Trial workers are forked from a clean process, so they may share more
memory than real ones do.

With --horizon it also chooses the collector's groups or batch_size. Rollouts
that take long are timed with a shorter horizon, of at least 32 steps. The
policy has no weights, so --in-workers leaves out the time to copy yours.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_env_arguments(parser)
    add, count = parser.add_argument, whole_number(1)
    add("--seconds", type=duration, default=SECONDS, metavar="S", help="time for it all (default: 45)")
    add(
        "--policy-latency",
        type=duration,
        default=0.0,
        metavar="S",
        help="seconds that the policy takes for each batch, whatever its size; the caller's core is kept "
        "busy that long",
    )
    envs = parser.add_mutually_exclusive_group().add_argument
    envs("--num-envs", type=count, metavar="N", help="keep to this many envs")
    envs("--max-envs", type=count, metavar="N", help="default: 64 or 4 a core, or fewer if they are costly")
    add("--lockstep", action="store_true", help="leave first-ready batches and groups out")
    add("--horizon", type=count, metavar="T", help="tune a RolloutCollector with this horizon")
    add("--in-workers", action="store_true", help="with --horizon: also try a CPU policy in the workers")


def run(args: argparse.Namespace) -> Report:
    if args.in_workers and not args.horizon:
        raise BadUsage("--in-workers is for a RolloutCollector; give its --horizon too")
    if (args.horizon or 0) >= MOST_SLOTS:
        raise BadUsage(f"--horizon: a rollout has at most {MOST_SLOTS - 1} steps, not {args.horizon}")
    return run_on_envs(args, functools.partial(_tune, began=time.monotonic()))


def _tune(args: argparse.Namespace, envs: NamedEnvs, began: float) -> Report:
    max_envs = envs.count(args.max_envs, "--max-envs")
    num_envs = None if args.max_envs else envs.count(args.num_envs)
    cost = probe(envs.factories[0])
    with progress(f"Tuning {args.env} for up to {args.seconds:g} s", args.seconds) as advance:
        tuned = tune(
            envs.factories,
            cost,
            seconds=args.seconds,
            deadline=began + args.seconds,
            policy_seconds=args.policy_latency,
            num_envs=num_envs,
            max_envs=max_envs,
            first_ready=not args.lockstep,
            horizon=args.horizon,
            in_workers=args.in_workers,
            on_slice=lambda: advance(time.monotonic() - began),
        )
    verdict = tuned.verdict

    def entry(setting: Setting) -> dict[str, Any]:
        spread = verdict.final.get(setting)
        return setting._asdict() | {
            "steps_per_second": verdict.speeds[setting],
            "final": spread and asdict(spread),
        }

    def chosen(setting: Setting) -> dict[str, Any]:
        return entry(setting) | {"code": code(envs, setting, cost.traits.kind, args.horizon)}

    data = {
        "format": "shmvec-tune",
        "version": FORMAT_VERSION,
        **env_keys(args),
        **asdict(cost.traits),
        "horizon": args.horizon,
        "timed_horizon": tuned.horizon,
        "policy_latency": args.policy_latency,
        "max_envs": tuned.max_envs,
        "seconds": time.monotonic() - began,
        "best": chosen(verdict.best),
        "best_lockstep": chosen(verdict.best_lockstep),
        "tried": [entry(setting) for setting in verdict.speeds],
        "failed": [setting._asdict() | {"error": why} for setting, why in tuned.failures.items()],
        "other_load": tuned.load_before,
        "other_load_during": tuned.load_during,
        "machine_is_busy": is_busy(tuned.load_during),
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy"]),
    }
    return Report(data, describe(data))
