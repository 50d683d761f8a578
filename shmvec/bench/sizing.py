"""What one env costs and what the machine has to spare, and so what a measurement can afford."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import psutil

from shmvec.bench.contenders import EnvFn
from shmvec.bench.host import Host, HostError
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


def load_warnings(load: float) -> list[str]:
    """A lockstep pool waits for its slowest worker, so even one busy core distorts the comparison."""
    return [f"Other programs kept {load:.1f} cores busy; measure again on an idle machine."] * (load >= 0.3)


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
    memory = psutil.Process().memory_info
    with contextlib.ExitStack() as stack:

        def start() -> Any:
            env = stack.enter_context(contextlib.closing(fn()))
            env.reset()
            return env

        bare_bytes, began = memory().rss, time.perf_counter()
        start()  # The first one pays for the imports.
        first_seconds = time.perf_counter() - began
        process_bytes, began = memory().rss, time.perf_counter()
        env = start()
        start_seconds = time.perf_counter() - began
        steps, stepping, cpu_began, loop_began = 0, 0.0, time.process_time(), time.perf_counter()
        while not steps or time.perf_counter() < loop_began + 0.1:
            action, began = env.action_space.sample(), time.perf_counter()
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
            steps, stepping = steps + 1, stepping + time.perf_counter() - began
        cpu_share = (time.process_time() - cpu_began) / (time.perf_counter() - loop_began)
        # A simulator may be a process of the env's own; and a vector env holds several of each observation.
        helpers = sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
        env_bytes = max(memory().rss - process_bytes, 0) + helpers // 2 + 8 * _size_of(observation)
    return EnvCost(
        process_bytes,
        env_bytes,
        start_seconds,
        stepping / steps,
        cpu_share=min(max(cpu_share, 1e-3), 1.0),
        import_seconds=max(first_seconds - start_seconds, 0.0),
        import_bytes=max(process_bytes - bare_bytes - env_bytes, 0),
    )


def _size_of(value: object) -> int:
    if isinstance(value, dict):
        value = tuple(value.values())
    return sum(map(_size_of, value)) if isinstance(value, tuple) else getattr(value, "nbytes", 8)
