"""The options that every entry point takes."""

import dataclasses
import difflib
import enum
import itertools
import math
import multiprocessing
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypedDict

from shmvec.ipc import linux
from shmvec.ipc.started import HASH_SEED

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS", "NUMBA_NUM_THREADS",
)  # fmt: skip


AutoresetName = Literal["SameStep", "NextStep", "Disabled"]
#: The enum is Gymnasium's `AutoresetMode`, which older versions lack.
Autoreset = AutoresetName | enum.Enum
Restart = Literal["worker", "env"]


class WorkerSetOptions(TypedDict, total=False):
    """The part of `PoolOptions` that `WorkerSet` takes as `**options`."""

    step_timeout: float | None
    start_timeout: float | None
    max_restarts: int
    worker_threads: int
    worker_environ: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None
    worker_init: Callable[[int], object] | None
    close_timeout: float | None
    accelerate: bool


class ShmVecEnvOptions(WorkerSetOptions, total=False):
    """`PoolOptions` without `start_method`, which `ShmVecEnv` has as an argument of its own."""

    num_workers: int | None
    pin_workers: bool
    caller_steps: bool
    restart: Restart


class PoolOptions(ShmVecEnvOptions, total=False):
    """The keywords that every class with workers takes as `**options`. An unknown one is a `TypeError`.

    Attributes:
        num_workers: How many worker processes to start, at most one for each env. The default, None, is one
            for each core that affinity and the cgroup's quota allow; compiled envs get only as many as make
            them faster. 0 runs the envs in the caller's process.
        step_timeout: Seconds that one env's step, reset or call may take before its worker counts as hung.
            The default, None, is no limit.
        start_timeout: The same for one env's construction, and for imports; 600 by default.
        close_timeout: Seconds for each env's `close`; 10 by default, and None for no limit. A worker that is
            stuck in a step is killed within 3 s. Any kill gives a warning.
        max_restarts: How many failures, in all, are repaired before the error is raised; 0 by default. At its
            next step a rebuilt env reports reward 0, truncated and `info["restarted"]`.
        restart: What is rebuilt when an env raises in `step` or `reset`. With "worker", the default, it is
            the worker and all its envs. With "env" it is that env alone, which also counts against
            `max_restarts`. Compiled and batched envs and `WorkerSet` refuse "env". A rebuild may take
            `start_timeout`.
        worker_init: `worker_init(worker_index)` runs in each worker, and in each replacement, before its
            factories. With `num_workers=0` or `caller_steps` it runs in the caller, with index 0.
        accelerate: Run exact, faster versions of the stock wrappers and envs in each env's stack. True by
            default. `stats()["accelerated"]` lists their classes.
        worker_threads: BLAS, OpenMP, numba and torch threads in each worker; 1 by default. The caller's stay
            as they are.
        worker_environ: Environment variables for the workers: a dict, or a function from the worker's index
            to one.
        start_method: One of multiprocessing's. With None, the default, workers are clean interpreters, which
            need no main guard; a factory that cannot be pickled then falls back to fork, with a warning.
        pin_workers: Pin each worker, with all that its envs start, to one core. False by default.
        caller_steps: The caller's process steps the first worker's envs itself. That saves a context switch,
            and gives up crash isolation and timeouts for those envs. False by default.
    """

    start_method: Literal["fork", "spawn", "forkserver"] | None


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def check_seconds(name: str, value: Any, *, zero: bool = False) -> float:
    """`value` as seconds; None is forever."""
    if value is None:
        return math.inf
    if not isinstance(value, numbers.Real) or not (float(value) > 0 or (zero and value == 0)):
        raise ValueError(f"{name} must be a positive number of seconds, or None for no limit, not {value!r}")
    return float(value)


@dataclasses.dataclass(frozen=True)
class Options:
    """The checked values of `PoolOptions`, with their defaults."""

    num_workers: int | None = None
    step_timeout: float | None = None
    start_timeout: float | None = 600.0
    max_restarts: int = 0
    worker_threads: int = 1
    worker_environ: Mapping[str, str] | Callable[[int], Mapping[str, str]] | None = None
    start_method: str | None = None
    pin_workers: bool = False
    caller_steps: bool = False
    worker_init: Callable[[int], object] | None = None
    close_timeout: float | None = 10.0
    restart: str = "worker"
    accelerate: bool = True

    @classmethod
    def parse(cls, options: Mapping[str, Any]) -> "Options":
        names = [field.name for field in dataclasses.fields(cls)]
        for name in options.keys() - names:
            close = difflib.get_close_matches(name, names, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the options are {', '.join(names)}"
            raise TypeError(f"unknown option {name!r}; {hint}")
        return cls(**options)

    def __post_init__(self) -> None:
        if self.num_workers is not None:
            check_integer("num_workers", self.num_workers, 0)
        check_integer("max_restarts", self.max_restarts, 0)
        check_integer("worker_threads", self.worker_threads, 1)
        check_seconds("step_timeout", self.step_timeout)
        check_seconds("start_timeout", self.start_timeout)
        check_seconds("close_timeout", self.close_timeout)
        if self.restart not in ("worker", "env"):
            raise ValueError(f'restart must be "worker" or "env", not {self.restart!r}')
        if self.accelerate not in (True, False):
            raise TypeError(f"accelerate must be True or False, not {self.accelerate!r}")
        if not (self.worker_init is None or callable(self.worker_init)):
            raise TypeError(f"worker_init must be a function of the worker's index, not {self.worker_init!r}")
        methods = multiprocessing.get_all_start_methods()
        if self.start_method not in (None, *methods):
            raise ValueError(f"start_method must be None or one of {methods}, not {self.start_method!r}")

    def environ_of(self, worker: int) -> dict[str, str]:
        given = self.worker_environ(worker) if callable(self.worker_environ) else self.worker_environ
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(isinstance(x, str) for x in (*given, *given.values())):
            raise TypeError(f"worker_environ must give a dict of strings to strings, not {given!r}")
        # A fixed seed gives sets of strings one order in all workers, and in every run.
        seed = os.environ.get(HASH_SEED, "")
        defaults = dict.fromkeys(_THREAD_VARIABLES, str(self.worker_threads))
        return defaults | {HASH_SEED: seed if seed.isdigit() else "1"} | dict(given)

    def core_of(self, worker: int) -> int | None:
        cores = linux.allowed_cores()
        return cores[worker % len(cores)] if self.pin_workers else None

    def home_of(self, worker: int, workers: int) -> int | None:
        """The core that an unpinned worker prefers, or None.

        Workers get one only if there is a worker for each core, so that several pools never crowd the same
        cores.
        """
        cores = linux.allowed_cores()
        return cores[worker] if workers == len(cores) > 1 and not self.pin_workers else None


def split_evenly(count: int, parts: int) -> list[range]:
    """Consecutive ranges that cover `count`, and differ in length by at most one."""
    size, extra = divmod(count, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(low, high) for low, high in itertools.pairwise(edges)]
