"""`shmvec tune ENV`: finds the env count, worker count and batch size, and prints the code for them."""

from __future__ import annotations

import argparse
import math
import time
from dataclasses import asdict
from typing import Any

from shmvec.bench.lineup import describe_machine, installed_versions
from shmvec.bench.search import MOST_IN_A_RACE, Grid, Setting, halvings, search
from shmvec.bench.sizing import EnvCost, other_load, probe
from shmvec.bench.trials import Trials
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import ENV_HELP, load_gymnasium_factory
from shmvec.cli.report import Report, progress
from shmvec.cli.tune_view import code, describe
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

FORMAT_VERSION = 1
SECONDS = 45.0

_SLICES = 300  # How many would fill the budget.
_STARTS = 25  # The budget must cover starting the largest pool this often.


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
    began, cores, memory = time.monotonic(), linux.usable_cores(), linux.available_memory() // 2
    fn = load_gymnasium_factory(args.env)
    with progress(f"Tuning {args.env} for up to {args.seconds:g} s", args.seconds) as advance:
        cost, load = probe(fn), other_load()
        with Trials(
            fn,
            cost,
            cores=cores,
            memory=memory,
            deadline=began + args.seconds,
            slice_seconds=min(args.seconds / _SLICES, 1.0),
            policy_seconds=args.policy_latency,
            on_slice=lambda: advance(time.monotonic() - began),
        ) as trials:
            most = args.num_envs or args.max_envs or _most_envs(cost, cores, trials, args.seconds)
            _require_memory(cost.pool_memory(most, min(most, cores)), memory, most)
            grid = Grid([most] if args.num_envs else halvings(most, cores), cores, not args.lockstep)
            verdict = search(grid, _guess(grid, cost, cores, trials, args.seconds), trials)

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
        "max_envs": most,
        "seconds": time.monotonic() - began,
        "best": entry(verdict.best) | {"code": code(args.env, verdict.best)},
        "best_lockstep": entry(verdict.best_lockstep) | {"code": code(args.env, verdict.best_lockstep)},
        "tried": [entry(setting) for setting in verdict.speeds],
        "failed": [setting._asdict() | {"error": why} for setting, why in trials.failures.items()],
        "other_load": load,
        "machine": describe_machine(),
        "versions": installed_versions(["shmvec", "gymnasium", "numpy"]),
    }
    return Report(data, describe(data))


def _most_envs(cost: EnvCost, cores: int, trials: Trials, seconds: float) -> int:
    def affordable(count: int) -> bool:
        starts_fast = _STARTS * trials.start_seconds(Setting(count, min(count, cores), count)) <= seconds
        return starts_fast and trials.allows(_guess(Grid([count], cores), cost, cores, trials, seconds))

    counts = halvings(cores << max((64 // cores).bit_length() - 1, 2))
    return next(filter(affordable, reversed(counts)), min(cores, 2))


def _require_memory(needed: int, memory: int, count: int) -> None:
    if MOST_IN_A_RACE * needed > memory:
        raise ShmvecError(
            f"tuning {count} envs needs about {MOST_IN_A_RACE * needed / 2**30:.1f} GiB, and the limit is "
            f"half of the free memory, {memory / 2**30:.1f} GiB; name fewer with --max-envs or --num-envs"
        )


def _guess(grid: Grid, cost: EnvCost, cores: int, trials: Trials, seconds: float) -> Setting:
    """All the envs in lockstep, on about as many workers as keep the cores busy."""
    most, enough = max(setting.num_envs for setting in grid.settings), cores / cost.cpu_share
    options = [s for s in grid.settings if s.lockstep and s.num_envs == most and s.num_workers]
    allowed = [s for s in options if trials.allows(s) and trials.start_seconds(s) <= seconds / 5]
    allowed = allowed or [s for s in options if s.num_workers <= cores]
    return min(allowed, key=lambda setting: abs(math.log(setting.num_workers / enough)))
