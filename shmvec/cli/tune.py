"""`shmvec tune ENV`: finds the env count, worker count and batch size, and prints the code for them."""

from __future__ import annotations

import argparse
import time
from dataclasses import asdict
from typing import Any

from shmvec.bench.lineup import describe_machine, installed_versions
from shmvec.bench.search import Setting
from shmvec.bench.sizing import is_busy
from shmvec.bench.tuning import tune
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import ENV_HELP, load_gymnasium_factory
from shmvec.cli.report import Report, progress
from shmvec.cli.tune_view import code, describe

FORMAT_VERSION = 1
SECONDS = 45.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, count = parser.add_argument, whole_number(1)
    add("env", metavar="ENV", help=ENV_HELP)
    add("--seconds", type=duration, default=SECONDS, metavar="S", help="time for it all (default: 45)")
    add("--policy-latency", type=duration, default=0.0, metavar="S", help="seconds the policy takes a batch")
    envs = parser.add_mutually_exclusive_group().add_argument
    envs("--num-envs", type=count, metavar="N", help="keep to this many envs")
    envs("--max-envs", type=count, metavar="N", help="default: 64 or 4 a core, or fewer if they are costly")
    add("--lockstep", action="store_true", help="leave first-ready batches out, as a drop-in class must")


def run(args: argparse.Namespace) -> Report:
    began = time.monotonic()
    fn = load_gymnasium_factory(args.env)
    with progress(f"Tuning {args.env} for up to {args.seconds:g} s", args.seconds) as advance:
        tuned = tune(
            fn,
            seconds=args.seconds,
            deadline=began + args.seconds,
            policy_seconds=args.policy_latency,
            num_envs=args.num_envs,
            max_envs=args.max_envs,
            first_ready=not args.lockstep,
            on_slice=lambda: advance(time.monotonic() - began),
        )
    verdict = tuned.verdict

    def entry(setting: Setting) -> dict[str, Any]:
        spread = verdict.final.get(setting)
        return setting._asdict() | {
            "steps_per_second": verdict.speeds[setting],
            "final": spread and asdict(spread),
        }

    data = {
        "format": "shmvec-tune",
        "version": FORMAT_VERSION,
        "env": args.env,
        "policy_latency": args.policy_latency,
        "max_envs": tuned.max_envs,
        "seconds": time.monotonic() - began,
        "best": entry(verdict.best) | {"code": code(args.env, verdict.best)},
        "best_lockstep": entry(verdict.best_lockstep) | {"code": code(args.env, verdict.best_lockstep)},
        "tried": [entry(setting) for setting in verdict.speeds],
        "failed": [setting._asdict() | {"error": why} for setting, why in tuned.failures.items()],
        "other_load": tuned.load_before,
        "other_load_during": tuned.load_during,
        "machine_is_busy": is_busy(tuned.load_during),
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy"]),
    }
    return Report(data, describe(data))
