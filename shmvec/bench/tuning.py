"""The measurement behind `shmvec tune`: which settings the budget allows, and where the search starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from shmvec.bench.kinds import EMBODIED, PETTINGZOO, EnvFn
from shmvec.bench.search import MOST_IN_A_RACE, Grid, Setting, Verdict, halvings, search
from shmvec.bench.sizing import EnvCost, other_load
from shmvec.bench.trials import Trials
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

_SLICES = 300  # How many would fill the budget.
_STARTS = 25  # The budget must cover starting the largest pool this often.
_LEAST_HORIZON = 32  # From here on, what a rollout costs beyond its steps hardly shows.


@dataclass(frozen=True)
class Tuned:
    verdict: Verdict
    max_envs: int
    failures: dict[Setting, str]
    load_before: float  #: The cores that other programs kept busy.
    load_during: float
    horizon: int | None  #: Of the rollouts that were timed.


def tune(
    fns: Sequence[EnvFn],
    cost: EnvCost,
    *,
    seconds: float,
    deadline: float,
    policy_seconds: float,
    num_envs: int | None,
    max_envs: int | None,
    first_ready: bool,
    horizon: int | None,
    in_workers: bool,
    on_slice: Callable[[], object],
) -> Tuned:
    """`seconds` is the whole budget, which ends at `deadline` by `time.monotonic`. With a `horizon` it
    tunes a collector, and with `in_workers` it also tries the policy there."""
    kind, slice_seconds = cost.traits.kind, min(seconds / _SLICES, 1.0)
    if horizon and kind == EMBODIED:
        raise ShmvecError("a RolloutCollector takes no embodied envs; leave --horizon out to tune a Driver")
    if not horizon and kind in (PETTINGZOO, EMBODIED):
        first_ready = False  # Their classes step only in lockstep.
    cores, memory = linux.usable_cores(), linux.available_memory() // 2
    load = other_load()
    with Trials(
        fns,
        cost,
        cores=cores,
        memory=memory,
        deadline=deadline,
        slice_seconds=slice_seconds,
        policy_seconds=policy_seconds,
        on_slice=on_slice,
    ) as trials:
        most = num_envs or max_envs or _most_envs(cost, cores, trials, seconds)
        _require_memory(cost.pool_memory(most, min(most, cores)), memory, most)
        counts = [most] if num_envs else halvings(most, cores)
        grid = Grid(counts, cores, first_ready, groups=bool(horizon), in_workers=in_workers)
        guess = _guess(grid, cost, cores, trials, seconds)
        if horizon:  # A rollout that takes many turns' time would leave room for only a few settings.
            fitting = int(slice_seconds / trials.pass_seconds(guess))
            trials.horizon = min(horizon, max(fitting, _LEAST_HORIZON))
        verdict = search(grid, guess, trials)
    return Tuned(verdict, most, trials.failures, load, trials.meter.load(), trials.horizon)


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
