"""Races between real pools, within a budget of time and memory."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import shmvec
from shmvec.bench.contenders import EnvFn, action_batches, calls_ahead, stepping
from shmvec.bench.host import Guest, Host, HostGroup, interleave_survivors
from shmvec.bench.measure import PAUSE_SECONDS, Contender
from shmvec.bench.search import MOST_IN_A_RACE, Setting
from shmvec.bench.sizing import EnvCost, LoadMeter

_HOST_SECONDS, _FORK_SECONDS = 0.25, 0.03  # CPU time to start and end each.


class Trials:
    """A `Track` on which each pool has a process of its own. Pools stay alive from one race to the next."""

    def __init__(
        self,
        fn: EnvFn,
        cost: EnvCost,
        *,
        cores: int,
        memory: int,
        deadline: float,
        slice_seconds: float,
        policy_seconds: float = 0.0,
        start_method: str | None = "fork",
        on_slice: Callable[[], object] = lambda: None,
    ) -> None:
        """`deadline` is by `time.monotonic`. Forking starts many workers fast, and is safe here: the process
        that forks has loaded none of the env's libraries."""
        self._fn, self._cost, self._cores, self._memory, self._deadline = fn, cost, cores, memory, deadline
        self._slice, self._policy, self._start_method = slice_seconds, policy_seconds, start_method
        self._on_slice = on_slice
        self._hosts = HostGroup()
        self._open: dict[Setting, Guest] = {}
        self._lateness = 1.0  # The last race's duration over its estimate.
        self.failures: dict[Setting, str] = {}
        self.meter = LoadMeter()

    def race(self, settings: Sequence[Setting], rounds: int) -> dict[Setting, list[float]]:
        began, foreseen = time.monotonic(), self._race_seconds(settings, rounds, list(self._open))
        for setting in self._open.keys() - set(settings):
            self._open.pop(setting).host.close()
        self._hosts.set_timeout(
            120 + 20 * max(self.start_seconds(s) + self.pass_seconds(s) for s in settings)
        )
        for setting in settings:
            if setting not in self._open:
                host = Host(self._hosts)
                self._open[setting] = host.open(_pool, self._fn, setting, self._policy, self._start_method)
        for guest in self._open.values():
            guest.wait()  # None may be timed while others are starting.
        names = {str(setting): setting for setting in settings}
        with self.meter.running():
            results, failures = interleave_survivors(
                {name: self._open[setting] for name, setting in names.items()},
                [str(settings[0])],
                rounds=rounds,
                seconds=self._slice,
                on_slice=self._on_slice,
            )
        self.failures |= {names[name]: why for name, why in failures.items()}
        self._lateness = max((time.monotonic() - began) / foreseen, 1.0)
        return {names[name]: [turn.rate for turn in turns] for name, turns in results.slices.items()}

    def spare_seconds(self, *races: tuple[Sequence[Setting], int]) -> float:
        alive: Sequence[Setting] = list(self._open)
        spare = self._deadline - time.monotonic()
        for settings, rounds in races:
            spare -= self._lateness * self._race_seconds(settings, rounds, alive)
            alive = settings
        return spare - self._lateness * sum(map(self._process_seconds, alive)) / 2  # To close them.

    def allows(self, setting: Setting) -> bool:
        needed = self._cost.pool_memory(setting.num_envs, setting.num_workers)
        quick = self.pass_seconds(setting) <= max(
            2 * self._slice, 4 * (self._cost.step_seconds + self._policy)
        )
        return quick and needed <= self._memory / MOST_IN_A_RACE

    def pass_seconds(self, setting: Setting) -> float:
        """About how long it takes to step each env once."""
        at_once = min(max(setting.num_workers, 1), self._cores / self._cost.cpu_share)
        batches = calls_ahead(setting.num_envs, setting.batch_size)
        return setting.num_envs * self._cost.step_seconds / at_once + batches * self._policy

    def start_seconds(self, setting: Setting) -> float:
        processes = max(setting.num_workers, 1)
        building = processes * self._cost.import_seconds + setting.num_envs * self._cost.start_seconds
        return building / min(processes, self._cores) + self._process_seconds(setting)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._hosts.close()

    def _process_seconds(self, setting: Setting) -> float:
        return (_HOST_SECONDS + setting.num_workers * _FORK_SECONDS) / self._cores

    def _race_seconds(self, settings: Sequence[Setting], rounds: int, alive: Sequence[Setting]) -> float:
        turns = sum(self._slice + PAUSE_SECONDS + 1.5 * self.pass_seconds(setting) for setting in settings)
        return (rounds + 1) * turns + sum(self.start_seconds(new) for new in settings if new not in alive)


@contextlib.contextmanager
def _pool(
    fn: EnvFn, setting: Setting, policy_seconds: float, start_method: str | None
) -> Iterator[Contender]:
    """One call steps as many envs as there are: a slow pool's batches come in bursts, and a turn that ended
    within one would be counted as far too fast."""
    count, workers, batch_size = setting
    options: dict[str, Any] = {"num_workers": workers, "start_method": start_method}

    def think() -> None:
        done = time.thread_time() + policy_seconds
        while time.thread_time() < done:
            pass

    if setting.lockstep:
        with shmvec.ShmVectorEnv([fn] * count, **options) as envs:

            def step(actions: Any) -> object:
                if policy_seconds:
                    think()
                return envs.step(actions)

            envs.reset()
            yield stepping(step, action_batches(envs.single_action_space, count), count)
        return

    with shmvec.Pool([fn] * count, batch_size=batch_size, **options) as pool:
        batches = calls_ahead(count, batch_size)

        def step_each(actions: Any) -> None:
            for _ in range(batches):
                env_ids = pool.recv().env_ids
                if policy_seconds:
                    think()
                pool.send(actions, env_ids)

        pool.async_reset()
        yield stepping(step_each, action_batches(pool.action_space, batch_size), batches * batch_size)
