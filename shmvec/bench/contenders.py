"""Vector envs as contenders. Each function is a setup: use it in a `with`, or give it to `Host.open`.

All count one step for each env in each call, and draw their actions before the clock starts. They seed no
env, since a seed makes an Atari env load its game again.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
from gymnasium.vector.utils import concatenate, create_empty_array

import shmvec
from shmvec.bench.kinds import EMBODIED, GYMNASIUM, PETTINGZOO, EnvFn, class_name, embodied_actions
from shmvec.bench.measure import Contender, Slice, repeat

_MOST_ACTIONS = 4096  # Sampling costs up to 100 us an action.


def sample_actions(space: gym.Space[Any], count: int, seed: int = 0) -> list[list[Any]]:
    """Rounds of `count` seeded random actions each, to be used in a cycle."""
    space = copy.deepcopy(space)
    space.seed(seed)
    pool = [space.sample() for _ in range(min(61 * count, _MOST_ACTIONS))]
    picks = np.random.default_rng(seed).integers(len(pool), size=(61, count))
    return [[pool[pick] for pick in row] for row in picks.tolist()]


def action_batches(space: gym.Space[Any], count: int) -> list[Any]:
    """The same, with each round batched as a vector env takes it."""
    empty: Any = partial(create_empty_array, space, count)
    return [concatenate(space, row, empty()) for row in sample_actions(space, count)]


def stepping(step: Callable[[Any], object], batches: Sequence[Any], count: int, warmup: int = 1) -> Contender:
    """The contender that calls `step` on each batch in turn. CPU time covers this process's descendants."""
    upcoming = itertools.cycle(batches).__next__
    pids = [child.pid for child in psutil.Process().children(recursive=True)]
    return repeat(lambda: step(upcoming()), count, pids=pids, warmup=warmup)


class VectorContender:
    """Steps a Gymnasium vector env, or the class that shmvec has for another `kind` of env."""

    def __init__(self, envs: Any, kind: str = GYMNASIUM) -> None:
        self.envs = envs
        envs.reset()
        if kind == EMBODIED:
            count, space, self.step = envs.length, embodied_actions(envs.act_space), partial(_drive, envs)
        elif kind == PETTINGZOO:
            count, self.step = envs.num_envs, envs.step
            space = gym.spaces.Dict([(a, envs.single_action_space(a)) for a in envs.possible_agents])
        else:
            count, space, self.step = envs.num_envs, envs.single_action_space, envs.step
        self.batches = action_batches(space, count)
        self._turn = stepping(self.step, self.batches, count)

    def __call__(self, seconds: float) -> Slice:
        return self._turn(seconds)

    def trace(self, path: Path, seconds: float) -> None:
        """For shmvec's own: write the timeline of a reset and a turn."""
        with self.envs.trace(path):
            self.envs.reset()
            self._turn(seconds)

    def accelerated(self) -> list[str]:
        """For shmvec's own: the classes of the layers that it accelerates."""
        return list(self.envs.stats()["accelerated"])

    def time_split(self, seconds: float) -> dict[str, float]:
        """For shmvec's own: the shares of a step's time, from a turn that reads `stats()` after each step.

        "env" is the workers' mean busy time, "waiting" is how much longer the slowest one took, and
        "transport" is the rest.
        """

        def busy() -> Any:
            return np.array([worker["busy_seconds"] for worker in self.envs.stats()["workers"]])

        batches = itertools.cycle(self.batches)
        self.step(next(batches))
        total = mean = slowest = 0.0
        before, end = busy(), time.perf_counter() + seconds
        while not total or time.perf_counter() < end:
            start = time.perf_counter()
            self.step(next(batches))
            elapsed = time.perf_counter() - start
            after = busy()
            spent, before = np.minimum(after - before, elapsed).tolist(), after
            total += elapsed
            mean += sum(spent) / len(spent)
            slowest += max(spent)
        return {"env": mean / total, "waiting": (slowest - mean) / total, "transport": 1 - slowest / total}


def _drive(driver: Any, actions: Any) -> None:
    driver(lambda carry, obs: (carry, actions, {}), steps=1)


@contextlib.contextmanager
def shm_vector_env(fns: Sequence[EnvFn], kind: str = GYMNASIUM, **options: Any) -> Iterator[VectorContender]:
    """shmvec's class for stepping this kind of env in lockstep."""
    options = {"options": options} if kind == EMBODIED else options
    with getattr(shmvec, class_name(kind))(fns, **options) as envs:
        yield VectorContender(envs, kind)


@contextlib.contextmanager
def sync_vector_env(fns: Sequence[EnvFn], **options: Any) -> Iterator[Contender]:
    with contextlib.closing(gym.vector.SyncVectorEnv(fns, **options)) as envs:
        yield VectorContender(envs)


@contextlib.contextmanager
def async_vector_env(fns: Sequence[EnvFn], **options: Any) -> Iterator[Contender]:
    """Forked, so that its one process per env shares what memory it can."""
    try:
        envs = gym.vector.AsyncVectorEnv(fns, context="fork", **options)
    except (ValueError, TypeError):  # It keeps only the standard, fixed-size spaces in shared memory.
        options["shared_memory"] = False
        envs = gym.vector.AsyncVectorEnv(fns, context="fork", **options)
    with contextlib.closing(envs):
        yield VectorContender(envs)


@contextlib.contextmanager
def first_ready_pool(fns: Sequence[EnvFn], batch_size: int, **options: Any) -> Iterator[Contender]:
    with shmvec.Pool(fns, batch_size=batch_size, **options) as pool:
        pool.async_reset()

        def step(actions: Any) -> object:
            batch = pool.recv()
            pool.send(actions, batch.env_ids)
            return batch

        batches = action_batches(pool.action_space, batch_size)
        yield stepping(step, batches, batch_size, warmup=calls_ahead(len(fns), batch_size))


def calls_ahead(num_envs: int, batch_size: int) -> int:
    """How many batches a first-ready pool can finish between turns. They must not be timed."""
    return -(-num_envs // batch_size)


@contextlib.contextmanager
def sb3_vec_env(fns: Sequence[EnvFn], kind: str, num_workers: int | None = None) -> Iterator[Contender]:
    """`kind` is "DummyVecEnv", "SubprocVecEnv" or "ShmVecEnv"; only the last takes `num_workers`."""
    from stable_baselines3.common import vec_env

    options: dict[str, Any] = {} if num_workers is None else {"num_workers": num_workers}
    if kind == "SubprocVecEnv":
        # By its default start method each worker would load a torch of its own, at about 200 MB.
        options = {"start_method": "fork"}
    cls = getattr(shmvec if kind == "ShmVecEnv" else vec_env, kind)
    with contextlib.closing(cls(list(fns), **options)) as envs:
        envs.reset()
        batches = [np.array(row) for row in sample_actions(envs.action_space, len(fns))]
        yield stepping(envs.step, batches, len(fns))
