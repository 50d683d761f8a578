"""`shmvec tune` against an exhaustive sweep of env counts, worker counts and batch sizes.

Every setting races tune's choice. The fastest few then race it again for longer, in pools that are started
as a user's would be. The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import math
import subprocess
import sys
import time
from functools import partial

from benchmarks.install_peers import ROOT
from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import Spread, figure
from shmvec.bench.search import MOST_IN_A_RACE, Grid, Setting, halvings, scaled
from shmvec.bench.sizing import probe
from shmvec.bench.trials import Trials
from shmvec.cli.arguments import duration, whole_number
from shmvec.cli.loading import load
from shmvec.cli.report import progress
from shmvec.ipc import linux

ENVS = {
    "cartpole": "CartPole-v1",
    "straggler": "benchmarks.workloads:make_straggler",
    "sleeper": "benchmarks.workloads:make_sleeper",
}
LEAST_SHARE, MOST_SECONDS = 0.9, 60
FINALISTS = 3


def tune(env: str, options: list[str]) -> tuple[dict, float]:
    began = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, "-m", "shmvec", "tune", env, "--json", *options], cwd=ROOT
    )
    return json.loads(output), time.perf_counter() - began


def sweep(env: str, chosen: Setting, settings: list[Setting], rounds: int, seconds: float) -> dict:
    """Steps per second in each round of the final, for `chosen` and the fastest of `settings`."""
    fns = load(env).factories
    limits = {"cores": linux.usable_cores(), "memory": linux.available_memory(), "deadline": math.inf}
    track = partial(Trials, fns, probe(fns[0]), slice_seconds=seconds, **limits)
    others, size, scores = [s for s in settings if s != chosen], MOST_IN_A_RACE - 1, {}
    with progress(f"Sweeping {len(settings)} settings", len(others)) as advance, track() as trials:
        for first in range(0, len(others), size):
            scores |= scaled(trials.race([chosen, *others[first : first + size]], rounds), chosen, 1)
            advance(first + size)
    fastest = sorted(scores.keys() - {chosen}, key=scores.get, reverse=True)[:FINALISTS]
    with track(start_method=None) as trials:
        return trials.race([chosen, *fastest], 7 * rounds)


def judge(rates: dict, chosen: Setting) -> tuple[Setting, Spread]:
    """The fastest setting of the final, and the chosen one's share of its speed."""
    scores = scaled(rates, chosen, 1)
    best = max(scores, key=scores.get)
    return best, Spread.of(a / b for a, b in zip(rates[chosen], rates[best], strict=True))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("envs", nargs="*", metavar="ENV", help=f"default: all of {', '.join(ENVS)}")
    add("--rounds", type=whole_number(1), default=3, help="7 times as many in the final (default: 3)")
    add("--slice", type=duration, default=0.12, metavar="S", help="seconds a turn (default: 0.12)")
    add("--tune", nargs=argparse.REMAINDER, default=[], help="the rest goes to `shmvec tune`")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.envs if name not in ENVS]:
        parser.error(f"no env is named {unknown[0]!r}; choose from {', '.join(ENVS)}")

    rows, all_met, cores = [], True, linux.usable_cores()
    for name in args.envs or ENVS:
        result, seconds = tune(ENVS[name], args.tune)
        chosen = Setting(*(result["best"][field] for field in ("num_envs", "num_workers", "batch_size")))
        grid = Grid(halvings(result["max_envs"], cores), cores)
        rates = sweep(ENVS[name], chosen, grid.settings, args.rounds, args.slice)
        best, share = judge(rates, chosen)
        close, quick = share.median >= LEAST_SHARE, seconds < MOST_SECONDS
        all_met &= close and quick
        rows.append([
            name, f"{len(result['tried'])} of {len(grid.settings)}", chosen[:3], best[:3],
            figure(Spread.of(rates[chosen]).median), f"{share} {verdict(close)}",
            f"{seconds:.0f} {verdict(quick)}",
        ])  # fmt: skip
    headings = ["env", "settings tried", "tune: envs, workers, batch", "sweep", "steps/s"]
    headings += [f"share of the sweep's best (target {LEAST_SHARE})", f"seconds (target {MOST_SECONDS})"]
    print(hardware(describe_machine()), markdown(headings, rows), sep="\n\n")
    return int(not all_met)


if __name__ == "__main__":
    raise SystemExit(main())
