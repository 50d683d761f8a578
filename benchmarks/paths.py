"""What the other ways of stepping cost, against a plain `step`. The exit status is 1 if a target is missed.

`step` is that of `ShmVectorEnv` in NextStep mode. Both sides of a row get the same random actions, drawn
beforehand, and the same number of workers.
"""

from __future__ import annotations

import argparse
import contextlib
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from benchmarks.workloads import WORKLOADS, Workload
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, Slice, interleave, repeat
from shmvec.cli.arguments import duration, whole_number

HORIZON = 128
ACTION_BATCHES = 251  # Longer than any episode here, and no multiple of the horizon.
CALLER_ENVS = 256


def null() -> Workload:
    return WORKLOADS["null"]


def compiled_cartpole() -> Workload:
    with shmvec.make_vec("shmvec/CartPole-v1") as envs:
        return Workload("compiled CartPole", envs.spec.entry_point, 4096)


def random_actions(space: gym.spaces.Discrete, count: int) -> Callable[[], np.ndarray]:
    """A function that gives the next batch of `count` actions."""
    batches = np.random.default_rng(0).integers(space.n, size=(ACTION_BATCHES, count))
    return itertools.cycle(list(batches)).__next__


@contextlib.contextmanager
def step(fns, **options):
    with shmvec.ShmVectorEnv(fns, **options) as envs:
        actions = random_actions(envs.single_action_space, len(fns))
        envs.reset(seed=0)
        yield repeat(lambda: envs.step(actions()), len(fns))


@contextlib.contextmanager
def same_step(fns, **options):
    with shmvec.Pool(fns, autoreset_mode="SameStep", **options) as pool:
        actions = random_actions(pool.action_space, len(fns))
        pool.reset(seed=0)
        yield repeat(lambda: pool.step(actions()), len(fns))


@contextlib.contextmanager
def collect(fns, **options):
    with shmvec.RolloutCollector(fns, HORIZON, seed=0, **options) as collector:
        actions = random_actions(collector.action_space, len(fns))
        yield repeat(lambda: collector.collect(lambda obs: actions()), HORIZON * len(fns))


@contextlib.contextmanager
def first_ready(fns, **options):
    size = len(fns) // 2
    with shmvec.Pool(fns, batch_size=size, autoreset_mode="NextStep", **options) as pool:
        actions = random_actions(pool.action_space, size)
        pool.async_reset(seed=0)
        # Between turns every env finishes a step. Those results must not count.
        yield repeat(lambda: pool.send(actions(), pool.recv().env_ids), size, warmup=4)


@contextlib.contextmanager
def caller_cost(num_workers: int, *, waiting: bool):
    """A contender whose seconds are the caller's CPU time.

    With `waiting`, that is the time in `step`, which includes any spinning. Without, it is the time in
    `step_async` and `step_wait`, and the workers finish during a sleep between the two.
    """
    with shmvec.ShmVectorEnv([null().make] * CALLER_ENVS, num_workers=num_workers) as envs:
        actions, clock, durations = (
            random_actions(envs.single_action_space, CALLER_ENVS),
            time.thread_time,
            [],
        )
        envs.reset(seed=0)
        for _ in range(7):
            began = time.perf_counter()
            envs.step(actions())
            durations.append(time.perf_counter() - began)
        pause = 2 * statistics.median(durations) + 1e-3

        def one_step() -> float:
            began = clock()
            if waiting:
                envs.step(actions())
                return clock() - began
            envs.step_async(actions())
            sending = clock() - began
            time.sleep(pause)
            began = clock()
            envs.step_wait()
            return sending + clock() - began

        def turn(seconds: float) -> Slice:
            one_step()
            end, costs = time.perf_counter() + seconds, [one_step()]
            while time.perf_counter() < end:
                costs.append(one_step())
            return Slice(len(costs), sum(costs))

        yield turn


@dataclass(frozen=True)
class Rate:
    """The steps per second of `path` are to be at least `target` times those of `step`."""

    path: Callable
    workload: Callable[[], Workload]
    target: float

    def measure(self, args: argparse.Namespace) -> tuple[list[object], bool]:
        fns, options = self.workload().fns, {"num_workers": args.num_workers}
        with self.path(fns, **options) as path, step(fns, **options) as baseline:
            results = interleave({"path": path, "step": baseline}, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("path", "step")
        rates = [f"{results.rate(name).median:,.0f} steps/s" for name in ("path", "step")]
        return [*rates, ratio, f"{self.target:g} or more"], ratio.median >= self.target


@dataclass(frozen=True)
class Cost:
    """The caller's CPU time for a step with many workers is to be at most `target` times that with 2."""

    waiting: bool
    target: float

    def measure(self, args: argparse.Namespace) -> tuple[list[object], bool]:
        cost = partial(caller_cost, waiting=self.waiting)
        with cost(args.many_workers) as many, cost(2) as two:
            results = interleave({"many": many, "two": two}, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("two", "many")
        costs = [f"{1e6 / results.rate(name).median:,.0f} us" for name in ("many", "two")]
        return [*costs, ratio, f"{self.target:g} or less"], ratio.median <= self.target


ROWS = {
    "collect-null": Rate(collect, null, 0.75),
    "collect-compiled": Rate(collect, compiled_cartpole, 0.45),
    "same-step-compiled": Rate(same_step, compiled_cartpole, 0.45),
    "first-ready-null": Rate(first_ready, null, 0.35),
    "caller-cost": Cost(waiting=True, target=6),
    "caller-cost-async": Cost(waiting=False, target=6),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=list(ROWS), metavar="ROW", help="of: %(choices)s")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    add("--slice", type=duration, default=0.2, metavar="S", help="seconds a turn (default: %(default)s)")
    add("--num-workers", type=whole_number(0), help="for the rates; the targets are for shmvec's default")
    add(
        "--many-workers",
        type=whole_number(2),
        default=128,
        help="for the costs; default, and the targets': 128",
    )
    args = parser.parse_args(argv)
    rows, missed = [], False
    for name in args.rows:
        cells, met = ROWS[name].measure(args)
        rows.append([name, *cells, verdict(met)])
        missed |= not met
    print(hardware(describe_machine()), end="\n\n")
    print(markdown(["row", "measured", "baseline", "ratio", "target", "verdict"], rows))
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
