"""Races between real pools, within a budget of time and memory."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np

import shmvec
from shmvec.bench.contenders import action_batches, calls_ahead, shm_vector_env, stepping
from shmvec.bench.host import Guest, Host, HostGroup, interleave_survivors
from shmvec.bench.kinds import EnvFn, first
from shmvec.bench.measure import PAUSE_SECONDS, Contender
from shmvec.bench.search import MOST_IN_A_RACE, Setting
from shmvec.bench.sizing import EnvCost, LoadMeter
from shmvec.buffers.tree import Tree, shape_of

_HOST_SECONDS, _FORK_SECONDS = 0.25, 0.03  # CPU time to start and end each.


class Trials:
    """A `Track` on which each pool has a process of its own. Pools stay alive from one race to the next."""

    def __init__(
        self,
        fns: Sequence[EnvFn],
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
        self._fns = cost.traits.for_shmvec(fns)
        self._cost, self._cores, self._memory, self._deadline = cost, cores, memory, deadline
        self.horizon: int | None = None  #: Set it before the first race, to race collectors.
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
            120 + 20 * max(self.start_seconds(s) + self._call_seconds(s) for s in settings)
        )
        for setting in settings:
            if setting not in self._open:
                self._open[setting] = self._start(setting)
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
        needed += 2 * (self.horizon or 0) * setting.num_envs * self._cost.obs_bytes  # One is held meanwhile.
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

    def _start(self, setting: Setting) -> Guest:
        fns, think = first(self._fns, setting.num_envs), functools.partial(_think, self._policy)
        options = {"num_workers": setting.num_workers, "start_method": self._start_method}
        if self.horizon:
            return Host(self._hosts).open(_collector, fns, setting, think, options, self.horizon)
        return Host(self._hosts).open(_pool, fns, setting, think, options, self._cost.traits.kind)

    def _call_seconds(self, setting: Setting) -> float:
        return self.pass_seconds(setting) * (self.horizon or 1)

    def _process_seconds(self, setting: Setting) -> float:
        return (_HOST_SECONDS + setting.num_workers * _FORK_SECONDS) / self._cores

    def _race_seconds(self, settings: Sequence[Setting], rounds: int, alive: Sequence[Setting]) -> float:
        turns = sum(self._slice + PAUSE_SECONDS + 1.5 * self._call_seconds(setting) for setting in settings)
        return (rounds + 1) * turns + sum(self.start_seconds(new) for new in settings if new not in alive)


def _think(seconds: float) -> None:
    if seconds:
        done = time.thread_time() + seconds
        while time.thread_time() < done:
            pass


@contextlib.contextmanager
def _pool(
    fns: Sequence[EnvFn], setting: Setting, think: Callable[[], None], options: dict[str, Any], kind: str
) -> Iterator[Contender]:
    """One call steps as many envs as there are: a slow pool's batches come in bursts, and a turn that ended
    within one would be counted as far too fast."""
    count, batch_size = setting.num_envs, setting.batch_size
    if setting.lockstep:
        with shm_vector_env(fns, kind, **options) as envs:

            def step(actions: Any) -> object:
                think()
                return envs.step(actions)

            yield stepping(step, envs.batches, count)
        return

    with shmvec.Pool(fns, batch_size=batch_size, **options) as pool:
        batches = calls_ahead(count, batch_size)

        def step_each(actions: Any) -> None:
            for _ in range(batches):
                env_ids = pool.recv().env_ids
                think()
                pool.send(actions, env_ids)

        pool.async_reset()
        yield stepping(step_each, action_batches(pool.action_space, batch_size), batches * batch_size)


@contextlib.contextmanager
def _collector(
    fns: Sequence[EnvFn], setting: Setting, think: Callable[[], None], options: dict[str, Any], horizon: int
) -> Iterator[Contender]:
    """One call is a rollout. No step is in flight between two, so a turn needs no warm-up."""
    if setting.groups > 1:
        options = options | {"groups": setting.groups}
    elif setting.batch_size < setting.num_envs:
        options = options | {"batch_size": setting.batch_size}
    with shmvec.RolloutCollector(fns, horizon, **options) as collector:
        policy = _RandomPolicy(collector.action_space, setting.batch_size, think)
        collect = functools.partial(collector.collect, context=True, in_workers=setting.in_workers)
        yield stepping(collect, [policy], horizon * setting.num_envs, warmup=0)


class _RandomPolicy:
    """Its actions are drawn beforehand, and are few, since a copy of it may go to the workers each time."""

    def __init__(self, space: Any, most: int, think: Callable[[], None]) -> None:
        self._tree, self._think, self._calls = Tree(shape_of(space), "action"), think, 0
        batches = action_batches(space, most)
        self._columns = [np.stack([leaf.pick(batch) for batch in batches]) for leaf in self._tree.leaves]

    def __call__(self, obs: Any, context: Any) -> Any:
        self._think()
        self._calls += 1
        count = len(context.env_ids)
        return self._tree.nest([column[self._calls % len(column), :count] for column in self._columns])
