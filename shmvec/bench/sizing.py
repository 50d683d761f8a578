"""What one env costs and what the machine has to spare, and so what a measurement can afford."""

from __future__ import annotations

import contextlib
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import psutil

from shmvec.bench.host import Host, HostError
from shmvec.bench.kinds import EnvFn, Traits, Trial
from shmvec.envs.accelerate import accelerate
from shmvec.envs.batched.factory import BatchedFactory
from shmvec.envs.block import BlockFactory
from shmvec.ipc import linux

# The pages that a forked Python worker soon has to itself, with room for a parent that has loaded torch.
FORK_BYTES = 20 << 20


@dataclass(frozen=True)
class EnvCost:
    process_bytes: int  #: Of a process that has loaded the env's libraries.
    env_bytes: int  #: Of each further env.
    start_seconds: float  #: To build and reset each further env.
    step_seconds: float
    cpu_share: float = 1.0  #: Of that time, how much it computes rather than waits.
    import_seconds: float = 0.0  #: What the first env of a process takes beyond the others.
    import_bytes: int = 0  #: The same for memory.
    accelerated: bool = False  #: Whether a pool accelerates any of its layers.
    obs_bytes: int = 0
    traits: Traits = field(default_factory=Traits)

    def memory(self, envs: int, processes: int = 1, forks: int = 0) -> int:
        """About the bytes that `envs` envs need, in so many fresh and so many forked processes."""
        return envs * self.env_bytes + processes * self.process_bytes + forks * FORK_BYTES

    def pool_memory(self, envs: int, workers: int) -> int:
        """The same for a pool whose workers are forked, and then each load the env's libraries."""
        return self.memory(envs, 1, workers) + workers * self.import_bytes


def other_load() -> float:
    """How many of the cores that this process may use are busy. Ask while nothing of its own runs."""
    percents, ours = psutil.cpu_percent(0.2, percpu=True), linux.allowed_cores()
    return sum(percent for core, percent in enumerate(percents) if core in ours) / 100


class LoadMeter:
    """The same as `other_load`, over a measurement: all CPU time on those cores that is not this process's
    or its descendants'. None of those may be killed while it runs."""

    def __init__(self) -> None:
        self._others = self._seconds = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        began, before = time.monotonic(), _others_seconds()
        yield
        self._others += _others_seconds() - before
        self._seconds += time.monotonic() - began

    def load(self) -> float:
        return max(self._others, 0.0) / max(self._seconds, 1.0)  # The kernel counts in ticks of 10 ms.


def _others_seconds() -> float:
    allowed = linux.allowed_cores()
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed]
    total = sum(times.user + times.nice + times.system + times.steal for times in cores)
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            own = process.cpu_times()
            total -= own.user + own.system + own.children_user + own.children_system
    return total


def is_busy(load: float) -> bool:
    """A lockstep pool waits for its slowest worker, so even part of a core distorts a comparison. Cores
    that a quota keeps this process from using do not count."""
    return load >= 0.3 + len(linux.allowed_cores()) - linux.usable_cores()


def load_warnings(load: float) -> list[str]:
    warning = (
        f"The machine is busy: other programs kept {load:.1f} cores busy. Measure again when it is idle."
    )
    return [warning] * is_busy(load)


@contextlib.contextmanager
def queue_clock() -> Iterator[Callable[[], int]]:
    """Gives the nanoseconds for which this thread has been ready to run, while others had the cores."""
    if not os.path.exists("/proc/thread-self/schedstat"):
        yield lambda: 0
        return
    with open("/proc/thread-self/schedstat", "rb") as file:
        yield lambda: int(os.pread(file.fileno(), 100, 0).split()[1])


def probe(fn: EnvFn) -> EnvCost:
    """Try the env in a process of its own. If it is broken, this is where the user hears of it."""
    with Host(timeout=None, quiet=False) as host:
        try:
            cost: EnvCost = host.answer(host.ask(_probe, fn))
        except HostError as error:
            if not host.alive:
                raise HostError(f"the env crashed while being built or stepped: {error}") from None
            raise
    return cost


def _probe(fn: EnvFn) -> EnvCost:
    warnings.filterwarnings("ignore", "single envs are needed here")  # By the probe, not by shmvec's pool.
    memory = psutil.Process().memory_info
    with queue_clock() as queued_ns, contextlib.ExitStack() as stack:

        def clock() -> float:
            """It stands still while other programs have the core, or the env would seem to wait."""
            return time.perf_counter() - queued_ns() / 1e9

        def start() -> Trial:
            trial = Trial(fn)
            stack.enter_context(contextlib.closing(trial.env)).reset()
            return trial

        bare_bytes, began = memory().rss, clock()
        start()  # The first one pays for the imports.
        first_seconds = clock() - began
        process_bytes, began = memory().rss, clock()
        env = (trial := start()).env
        start_seconds = clock() - began
        steps, stepping, cpu_began, loop_began = 0, 0.0, time.process_time(), clock()
        while not steps or clock() < loop_began + 0.1:
            action, began = env.action_space.sample(), clock()
            observation, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
            steps, stepping = steps + 1, stepping + clock() - began
        cpu_share = (time.process_time() - cpu_began) / (clock() - loop_began)
        # A simulator may be a process of the env's own; and a vector env holds several of each observation.
        helpers = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
        env_bytes = max(memory().rss - process_bytes, 0) + helpers // 2 + 8 * _size_of(observation)
        accelerated = not isinstance(fn, BlockFactory) and any(accelerate([env]))
        is_compiled = isinstance(fn, BlockFactory) and not isinstance(fn, BatchedFactory)  # So not wrapped.
        traits = Traits(trial.kind, trial.has_mask and not is_compiled, np.size(reward) > 1)
    return EnvCost(
        process_bytes,
        env_bytes,
        start_seconds,
        max(stepping / steps, 1e-7),
        cpu_share=min(max(cpu_share, 1e-3), 1.0),
        import_seconds=max(first_seconds - start_seconds, 0.0),
        import_bytes=max(process_bytes - bare_bytes - env_bytes, 0),
        accelerated=accelerated,
        obs_bytes=_size_of(observation),
        traits=traits,
    )


def _size_of(value: object) -> int:
    if isinstance(value, dict):
        value = tuple(value.values())
    return sum(map(_size_of, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 8)
