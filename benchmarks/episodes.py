"""EpisodeSampler and ParameterEvaluator against their speed targets, which are set for two cores.

The exit status is 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import itertools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import shmvec
from benchmarks.tables import hardware, markdown, verdict
from shmvec.bench.ceiling import ceilings
from shmvec.bench.contenders import sample_actions
from shmvec.bench.lineup import describe_machine
from shmvec.bench.measure import ROUNDS, Contender, Slice, interleave, repeat
from shmvec.cli.arguments import duration, whole_number
from shmvec.ipc.linux import usable_cores

Pair = Iterator[tuple[Contender, Contender]]


class Uneven(gym.Env):
    """A step computes for as many milliseconds as its action says."""

    observation_space = gym.spaces.Box(0, 1, (4,))
    action_space = gym.spaces.Box(1, 10, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        end = time.thread_time() + action.item() / 1000  # CPU time: a core that is shared shows.
        while time.thread_time() < end:
            pass
        return np.zeros(4, np.float32), 0.0, False, False, {}


def make_policy(env_id: str):
    """An untrained network of two hidden layers, which takes one thread, as is fastest at this size."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    torch.set_num_threads(1)
    inputs, last, outputs = {
        "CartPole-v1": (4, nn.Softmax(1), "probabilities"),
        "Pendulum-v1": (3, nn.Softplus(), "gaussian"),
    }[env_id]
    layers = nn.Linear(inputs, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2), last
    return shmvec.torch_policy(nn.Sequential(*layers), outputs)


def play(env: gym.Env, policy, seed: int | None = None) -> list:
    """One episode, as a user would write it."""
    (obs, _), steps, over = env.reset(seed=seed), [], False
    while not over:
        after, reward, terminated, truncated, _ = env.step(action := policy(obs))
        steps.append((obs, action, reward))
        obs, over = after, terminated or truncated
    return steps


def play_in_new_env(env_id: str, policy, seed: int) -> list:
    np.random.seed(seed)
    with gym.make(env_id) as env:
        return play(env, policy, seed)


def count_steps(call: Callable[[], list]) -> Contender:
    """The contender that counts the steps of the episodes that `call` returns."""

    def turn(seconds: float) -> Slice:
        steps, start = 0, time.perf_counter()
        while (spent := time.perf_counter() - start) < seconds or not steps:
            steps += sum(map(len, call()))
        return Slice(steps, spent)

    return turn


@contextmanager
def against_serial(env_id: str, n: int) -> Pair:
    policy = make_policy(env_id)
    with shmvec.EpisodeSampler(partial(gym.make, env_id), policy) as sampler, gym.make(env_id) as env:
        yield (
            count_steps(lambda: sampler.sample(n)),
            count_steps(lambda: [play(env, policy) for _ in range(n)]),
        )


@contextmanager
def against_fresh_pool(env_id: str, n: int) -> Pair:
    policy, seeds = make_policy(env_id), itertools.count()

    def fresh_pool() -> list:
        with multiprocessing.get_context("fork").Pool(usable_cores()) as pool:  # The quickest to start.
            return pool.map(partial(play_in_new_env, env_id, policy), itertools.islice(seeds, n))

    with shmvec.EpisodeSampler(partial(gym.make, env_id), policy) as sampler:
        yield count_steps(lambda: sampler.sample(n)), count_steps(fresh_pool)


@contextmanager
def against_ceiling() -> Pair:
    cores = usable_cores()
    # The very actions through which the ceiling's processes cycle.
    params = np.concatenate([sample_actions(Uneven.action_space, 1, rank) for rank in range(cores)])[:, 0]
    with shmvec.ParameterEvaluator(Uneven) as evaluator, ceilings([Uneven] * cores) as bare:
        yield repeat(lambda: evaluator(params), len(params), warmup=0), bare["free_ceiling"]


class Case(NamedTuple):
    title: str
    target: float
    open: Callable


CASES = {
    "short": Case(
        "128 CartPole episodes, times a serial loop", 1.7, partial(against_serial, "CartPole-v1", 128)
    ),
    "long": Case(
        "16 Pendulum episodes, times a serial loop", 1.7, partial(against_serial, "Pendulum-v1", 16)
    ),
    "pool": Case("8 CartPole episodes, times a fresh Pool", 3, partial(against_fresh_pool, "CartPole-v1", 8)),
    "evaluator": Case("evaluations of 1 to 10 ms, share of the free ceiling", 0.9, against_ceiling),
}


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES), help="default: all")
    add("--rounds", type=whole_number(1), default=ROUNDS, help="default: %(default)s")
    add("--slice", type=duration, default=0.25, metavar="S", help="seconds a turn (default: %(default)s)")
    args = parser.parse_args(argv)

    rows, missed = [], False
    for case in map(CASES.get, args.cases):
        with case.open() as (ours, other):
            results = interleave({"ours": ours, "other": other}, rounds=args.rounds, seconds=args.slice)
        ratio = results.ratio("ours", "other")
        missed |= ratio.median < case.target
        target = f"{case.target:g} {verdict(ratio.median >= case.target)}"
        rows.append([case.title, ratio, target, results.rate("ours"), results.rate("other")])
    print(hardware(describe_machine()), end="\n\n")
    print(markdown(["case", "median (quartiles)", "target", "shmvec's steps/s", "the other's"], rows))
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
