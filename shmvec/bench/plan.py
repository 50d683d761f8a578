"""Sizes the measurement of `shmvec bench` to the env and the machine."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from shmvec.bench.lineup import SB3
from shmvec.bench.measure import PAUSE_SECONDS, ROUNDS, SLICE_SECONDS
from shmvec.bench.sizing import EnvCost
from shmvec.errors import ShmvecError

_START_SECONDS = 5.0  # What building all contenders' envs may take by default.
_TORCH_BYTES = 400 << 20
_PROCESS_PER_ENV = ("sb3_subproc", "async")
_MOST_PROCESSES = 512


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
        pools = len({"shmvec", "shmvec_plain", "shmvec_sb3"} & set(chosen))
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

    skipped = {}
    if num_envs > _MOST_PROCESSES:
        skipped = dict.fromkeys(_PROCESS_PER_ENV, f"skipped: it would start {num_envs} processes")
    for group in ("sb3_subproc",), SB3, ("async",), ("lockstep_ceiling", "free_ceiling"), ("shmvec_plain",):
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
