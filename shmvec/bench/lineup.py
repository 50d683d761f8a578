"""The measurement behind `shmvec bench`: shmvec beside the usual alternatives, on one env."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from shmvec.bench import contenders
from shmvec.bench.ceiling import ceilings
from shmvec.bench.host import Host, HostGroup, interleave_survivors
from shmvec.bench.kinds import EnvFn, Traits
from shmvec.bench.measure import ROUNDS, SLICE_SECONDS, Contender, Results
from shmvec.bench.sizing import LoadMeter
from shmvec.ipc import linux

LABELS = {
    "shmvec": "shmvec ShmVectorEnv",
    "shmvec_plain": "shmvec, accelerate=False",
    "sync": "Gymnasium SyncVectorEnv",
    "async": "Gymnasium AsyncVectorEnv",
    "shmvec_sb3": "shmvec ShmVecEnv",
    "sb3_dummy": "SB3 DummyVecEnv",
    "sb3_subproc": "SB3 SubprocVecEnv",
    "lockstep_ceiling": "lockstep ceiling",
    "free_ceiling": "free ceiling",
}
SB3 = ("shmvec_sb3", "sb3_dummy", "sb3_subproc")


@dataclass(frozen=True)
class Outcome:
    results: Results
    failures: dict[str, str]  #: Why a contender dropped out.
    time_split: dict[str, float]
    accelerated: Sequence[str] = ()  #: As in shmvec's `stats()`.
    other_load: float = 0.0  #: The cores that other programs kept busy meanwhile.


def run_lineup(
    fns: Sequence[EnvFn],
    names: Collection[str],
    *,
    traits: Traits | None = None,
    num_workers: int | None = None,
    rounds: int = ROUNDS,
    seconds: float = SLICE_SECONDS,
    timeout: float = 120,
    quiet: bool = True,
    trace: Path | None = None,
    on_slice: Callable[[], object] = lambda: None,
) -> Outcome:
    """Measure shmvec and those of `LABELS` that are in `names`, each with its default arguments.

    The `trace` is of a turn of its own, after the others, so that it changes no figure.
    """
    traits = traits or Traits()
    for_peers = traits.for_peers(fns)
    pool = functools.partial(contenders.shm_vector_env, traits.for_shmvec(fns), traits.kind)
    with HostGroup(timeout=timeout) as group, contextlib.ExitStack() as stack:
        entries: dict[str, Contender] = {}
        if set(SB3) & set(names):  # First, since it starts slowest; and all in one host, to load torch once.
            sb3 = Host(group)
            for name, kind, workers in (
                ("sb3_subproc", "SubprocVecEnv", None),
                ("sb3_dummy", "DummyVecEnv", None),
                ("shmvec_sb3", "ShmVecEnv", num_workers),
            ):
                if name in names:
                    entries[name] = sb3.open(contenders.sb3_vec_env, for_peers, kind, workers)
        ours = Host(group, quiet=quiet).open(pool, num_workers=num_workers)
        entries["shmvec"] = ours
        if "shmvec_plain" in names:
            entries["shmvec_plain"] = Host(group).open(pool, num_workers=num_workers, accelerate=False)
        for name, setup in ("sync", contenders.sync_vector_env), ("async", contenders.async_vector_env):
            if name in names:
                entries[name] = Host(group).open(setup, for_peers)
        if "lockstep_ceiling" in names or "free_ceiling" in names:
            entries |= stack.enter_context(ceilings(traits.for_loops(fns), timeout=timeout))

        chosen = {name: entries[name] for name in LABELS if name == "shmvec" or name in names}
        with (meter := LoadMeter()).running():
            results, failures = interleave_survivors(
                chosen, ["shmvec"], rounds=rounds, seconds=seconds, on_slice=on_slice
            )
            time_split = ours.call("time_split", 2 * seconds)
        if trace is not None:
            ours.call("trace", trace, 4 * seconds)
        return Outcome(results, failures, time_split, ours.call("accelerated"), meter.load())


def summary(results: Results, name: str, reference: str = "shmvec") -> dict[str, Any]:
    """One contender's figures, as they stand in JSON."""
    return {
        "steps_per_second": asdict(results.rate(name)),
        "shmvec_ratio": asdict(results.ratio(reference, name)),
        "p50_seconds": results.latency(name, 0.5),
        "p99_seconds": results.latency(name, 0.99),
        "cores_used": results.cores(name),
    }


def describe_machine() -> dict[str, Any]:
    """The hardware and system, with nothing that identifies the machine or its user."""
    lines = Path("/proc/cpuinfo").read_text().splitlines() if os.path.exists("/proc/cpuinfo") else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": linux.usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    }


def installed_versions(packages: Iterable[str], path: list[str] | None = None) -> dict[str, str]:
    """The version of each of the packages that is installed, here or on `path`."""
    return {
        package: found.version
        for package in packages
        for found in list(metadata.distributions(name=package, path=path or sys.path))[:1]
    }
