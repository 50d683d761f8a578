"""The measurement behind `shmvec tune`: which settings the budget allows, and where the search starts."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from shmvec.bench.contenders import EnvFn
from shmvec.bench.search import MOST_IN_A_RACE, Grid, Setting, Verdict, halvings, search
from shmvec.bench.sizing import EnvCost, other_load, probe
from shmvec.bench.trials import Trials
from shmvec.errors import ShmvecError
from shmvec.ipc import linux

_SLICES = 300  # How many would fill the budget.
_STARTS = 25  # The budget must cover starting the largest pool this often.


@dataclass(frozen=True)
class Tuned:
    verdict: Verdict
    max_envs: int
    failures: dict[Setting, str]
    load_before: float  #: The cores that other programs kept busy.
    load_during: float


def tune(
    fn: EnvFn,
    *,
    seconds: float,
    deadline: float,
    policy_seconds: float,
    num_envs: int | None,
    max_envs: int | None,
    first_ready: bool,
    on_slice: Callable[[], object],
) -> Tuned:
    """`seconds` is the whole budget, which ends at `deadline` by `time.monotonic`."""
    cores, memory = linux.usable_cores(), linux.available_memory() // 2
    cost, load = probe(fn), other_load()
    with Trials(
        fn,
        cost,
        cores=cores,
        memory=memory,
        deadline=deadline,
        slice_seconds=min(seconds / _SLICES, 1.0),
        policy_seconds=policy_seconds,
        on_slice=on_slice,
    ) as trials:
        most = num_envs or max_envs or _most_envs(cost, cores, trials, seconds)
        _require_memory(cost.pool_memory(most, min(most, cores)), memory, most)
        grid = Grid([most] if num_envs else halvings(most, cores), cores, first_ready)
        verdict = search(grid, _guess(grid, cost, cores, trials, seconds), trials)
    return Tuned(verdict, most, trials.failures, load, trials.meter.load())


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
