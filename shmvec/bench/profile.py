"""The measurement behind `shmvec bench --profile`: what each layer of one env costs, and its resets.

Two copies of the env, one of them accelerated, take turns in one process. Each plays half of its turns with
a timer on every layer, which gives the layers' shares, and half with none, which gives the total. The
timers' own cost is taken off, and they change no layer, so acceleration works as in a pool.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from time import monotonic, perf_counter_ns
from typing import Any, NamedTuple

from shmvec.bench.contenders import sample_actions
from shmvec.bench.host import Host
from shmvec.bench.kinds import LAYERS, EnvFn
from shmvec.bench.sizing import queue_clock
from shmvec.envs.accelerate import accelerate
from shmvec.envs.access import layers

_TURN_SECONDS = 0.02
_RESETS = 3  # If no episode ends by itself, this many are cut short.
_LEAST_SHARE = 0.05  # Of a step. A smaller part is not worth working on.
_RETURN = -1

#: A layer's depth as its `step` begins, or `_RETURN` as one ends; and when, by `perf_counter_ns`.
_Event = tuple[int, int]


@dataclass(frozen=True)
class LayerCost:
    """Times are for one step of the whole env, without the layers beneath."""

    name: str
    accelerated: bool
    calls: float  #: Of its `step`. With 0, a layer above does its work, and has its time.
    seconds: float  #: In a pool, by default.
    plain_seconds: float  #: With `accelerate=False`.


@dataclass(frozen=True)
class Profile:
    layers: list[LayerCost]  #: From the outside in.
    reset_seconds: float
    plain_reset_seconds: float
    episode_steps: float | None  #: Steps for each reset; None if no episode ended.
    #: The index of the costliest layer that is not accelerated, or "resets"; None if all those are cheap.
    next: int | str | None


def profile(fn: EnvFn, seconds: float, timeout: float) -> Profile:
    with Host(timeout=timeout + seconds) as host:
        measured: Profile = host.answer(host.ask(_profile, fn, seconds))
    return measured


def _profile(fn: EnvFn, seconds: float) -> Profile:
    with queue_clock() as queued_ns, contextlib.ExitStack() as stack:
        overhead = _timer_overhead()
        env = stack.enter_context(contextlib.closing(fn()))
        (accelerated,) = accelerate([env])
        fast = plain = _Player(env, overhead, queued_ns)
        if accelerated:
            plain = _Player(stack.enter_context(contextlib.closing(fn())), overhead, queued_ns)
        players, deadline = dict.fromkeys([fast, plain]), monotonic() + seconds
        while monotonic() < deadline or not all(each.has_results() for each in players):
            for each, timed in itertools.product(players, (False, True)):
                each.play(_TURN_SECONDS, timed)
        episode_steps = fast.steps / len(fast.resets) if fast.resets else None
        reset_seconds, plain_reset_seconds = fast.reset_seconds(), plain.reset_seconds()
        names = [type(layer).__name__ for layer in fast.layers]
        rows = zip(names, fast.calls(), fast.layer_seconds(), plain.layer_seconds(), strict=True)
        costs = [LayerCost(name, name in accelerated, *row) for name, *row in rows]
    resets = reset_seconds / episode_steps if episode_steps else 0.0
    return Profile(costs, reset_seconds, plain_reset_seconds, episode_steps, _next(costs, resets))


def _next(costs: Sequence[LayerCost], resets: float) -> int | str | None:
    parts: dict[int | str, float] = {i: cost.seconds for i, cost in enumerate(costs) if _is_users(cost)}
    parts["resets"] = resets
    costliest = max(parts, key=parts.__getitem__)
    return (
        costliest if parts[costliest] >= _LEAST_SHARE * sum([resets, *(c.seconds for c in costs)]) else None
    )


def _is_users(cost: LayerCost) -> bool:
    """Whether it is the user's to improve."""
    return not cost.accelerated and cost.name not in LAYERS


class _Overhead(NamedTuple):
    """The nanoseconds that one timer adds."""

    to_caller: float
    to_layer: float


class _Player:
    """Steps one env with random actions, and adds up where the time went."""

    def __init__(self, env: Any, overhead: _Overhead, queued_ns: Callable[[], int]) -> None:
        self.layers = [layer for layer in layers(env) if layer is env or hasattr(type(layer), "step")]
        self.steps = 0
        self.resets: list[int] = []  #: Nanoseconds.
        self._env, self._overhead, self._queued_ns = env, overhead, queued_ns
        self._actions = itertools.cycle([action for (action,) in sample_actions(env.action_space, 1)])
        env.reset()
        for _ in range(3):  # The first steps run Gymnasium's checks, and may compile.
            if any(env.step(next(self._actions))[2:4]):
                env.reset()
        self._bare_ns = self._bare_steps = self._timed_steps = 0
        self._spent_ns, self._calls = [0.0] * len(self.layers), [0] * len(self.layers)

    def play(self, seconds: float, timed: bool) -> None:
        env, events, deadline = self._env, list[_Event](), monotonic() + seconds
        with _timers(self.layers if timed else [], events):
            while monotonic() < deadline:
                action, queued = next(self._actions), self._queued_ns()
                events[:] = [(0, perf_counter_ns())]
                result = env.step(action)
                events.append((_RETURN, perf_counter_ns()))
                self._count(events, self._queued_ns() - queued, timed)
                if result[2] or result[3]:
                    self.resets.append(self._reset())

    def has_results(self) -> bool:
        return self._bare_steps > 0 and self._timed_steps > 0

    def calls(self) -> list[float]:
        return [count / self._timed_steps for count in self._calls]

    def layer_seconds(self) -> list[float]:
        """The timed steps' shares of what a step takes with no timers."""
        spent = [
            max(each, 1e-9) if calls else 0.0 for each, calls in zip(self._spent_ns, self._calls, strict=True)
        ]
        return [each / sum(spent) * self._bare_ns / self._bare_steps / 1e9 for each in spent]

    def reset_seconds(self) -> float:
        for _ in range(0 if self.resets else _RESETS):
            self._env.step(next(self._actions))  # An untouched env may reset for free.
            self.resets.append(self._reset())
        return statistics.fmean(self.resets) / 1e9

    def _reset(self) -> int:
        queued, began = self._queued_ns(), perf_counter_ns()
        self._env.reset()
        return max(perf_counter_ns() - began - (self._queued_ns() - queued), 0)

    def _count(self, events: Sequence[_Event], lost_ns: int, timed: bool) -> None:
        """Add one step, less the time in which other programs had the core."""
        self.steps += 1
        elapsed_ns = events[-1][1] - events[0][1]
        if lost_ns >= elapsed_ns:  # That was just before the step or just after it.
            return
        if not timed:
            self._bare_ns += elapsed_ns - lost_ns
            self._bare_steps += 1
            return
        self._timed_steps += 1
        # A layer loses the core as often as it has it, so over many steps this leaves each its own time.
        kept = 1 - lost_ns / elapsed_ns
        running: list[int] = []
        for (depth, start), (_, end) in itertools.pairwise(events):
            if depth == _RETURN:
                running.pop()
            else:
                if running:
                    self._spent_ns[running[-1]] -= self._overhead.to_caller
                    self._spent_ns[depth] -= self._overhead.to_layer
                running.append(depth)
                self._calls[depth] += 1
            self._spent_ns[running[-1]] += kept * (end - start)


@contextlib.contextmanager
def _timers(stack: Sequence[Any], events: list[_Event]) -> Iterator[None]:
    """Have each layer but the outermost log its steps in `events`."""
    timers = {cls: _Timer(cls) for cls in map(type, stack) if hasattr(cls, "step")}
    for depth, layer in enumerate(stack):
        if timer := timers.get(type(layer)):
            timer.steps[id(layer)] = _logged(layer.step, depth, events.append) if depth else layer.step
    with contextlib.ExitStack() as undo:
        for cls, timer in timers.items():
            own = vars(cls).get("step")
            with contextlib.suppress(TypeError):  # A class that is written in C.
                cls.step = timer
                undo.callback(*((delattr, cls, "step") if own is None else (setattr, cls, "step", own)))
        yield


def _logged(step: Callable[..., Any], depth: int, log: Callable[[_Event], None]) -> Callable[..., Any]:
    def logged(*args: Any, **kwargs: Any) -> Any:
        log((depth, perf_counter_ns()))
        try:
            return step(*args, **kwargs)
        finally:
            log((_RETURN, perf_counter_ns()))

    return logged


class _Timer:
    """Stands in for `step` in a class.

    Fast methods give way when a layer beneath has been given another `step`, so no instance may change. As
    a data descriptor this comes before an instance's own `step`, and yet is not seen there or on the class.
    """

    def __init__(self, cls: type) -> None:
        self.steps: dict[int, Callable[..., Any]] = {}  #: By the id of the layer.
        self._stock = inspect.getattr_static(cls, "step")

    def __get__(self, instance: Any, owner: type) -> Any:
        return self.steps.get(id(instance)) or self._stock.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)["step"] = value


def _timer_overhead() -> _Overhead:
    """From a layer that does nothing."""

    class Idle:
        def step(self, action: Any) -> None:
            pass

    def spans(timed: bool) -> list[float]:
        idle, events, rows = Idle(), list[_Event](), []
        with _timers([None, idle] if timed else [], events):
            for _ in range(1000):
                events[:] = [(0, perf_counter_ns())]
                idle.step(None)
                events.append((_RETURN, perf_counter_ns()))
                rows.append([end - start for (_, start), (_, end) in itertools.pairwise(events)])
        return [statistics.median(column) for column in zip(*rows, strict=True)]

    (bare,), (before, inside, after) = spans(False), spans(True)
    return _Overhead(before + after - bare, inside)
