"""`batched`, and the factory that it returns."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv

from shmvec.envs.batched.block import BatchedBlock
from shmvec.envs.batched.shards import Shard, shard_of
from shmvec.envs.batched.single import SingleEnv
from shmvec.envs.block import Block
from shmvec.envs.index import build_as, env_index
from shmvec.envs.python import PythonBlock
from shmvec.errors import MismatchError, UsageError


def batched(make: Callable[[int], Any], num_envs: int) -> list[Callable[[], Any]]:
    """Host an env that steps a whole batch by itself. Pass the result wherever `env_fns` is taken.

    By default one worker holds all the envs, which gives the env's own results and suits one that has
    threads. With `num_workers=k`, each worker builds a shard. Autoreset modes, seeds, masked resets and steps
    of only some envs are translated where that is exact; otherwise the call fails and says why.

    An env's own autoreset mode always works. NextStep also serves as Disabled, where stepping an ended env is
    an error. Under vector wrappers, NextStep cannot become SameStep, and all envs step together. Rewards are
    float64, observations have their space's dtype, and every key of the infos has a mask.

    `get_attr` reads the native env's numbers and strings, and `render` works. Other attributes, `set_attr`,
    `call` and `keep_options` need a `SyncVectorEnv`, whose single envs they reach. `step_timeout` bounds the
    step of a whole shard. A restart builds the shard again, with new seeds.

    Args:
        make: `make(n)` builds a `gymnasium.vector.VectorEnv` of n envs, such as ale-py's `AtariVectorEnv` or
            an EnvPool from `envpool.make_gymnasium`. It runs in a worker, and inside it `env_index()` is the
            index of the first of those envs.
        num_envs: How many envs there are in all; at least 1.

    Returns:
        A list of `num_envs` equal factories, so a slice of it is a smaller batch. Where single envs are
        needed, each is `make(1)`, with a warning. That is so in `Driver`, `PlainVecEnv`, the classes that
        play episodes, and a list with other factories.
    """
    if not callable(make):
        raise TypeError(f"make must be a function that builds a vector env of n envs, not {make!r}")
    if isinstance(num_envs, bool) or not isinstance(num_envs, int | np.integer) or num_envs < 1:
        raise ValueError(f"num_envs must be an integer of at least 1, not {num_envs!r}")
    return [BatchedFactory(make, int(num_envs))] * num_envs


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedFactory:
    """A `BlockFactory`, which can also build one env."""

    make: Callable[[int], Any]
    num_envs: int

    def __call__(self) -> Any:
        try:
            index = env_index()
        except UsageError:
            index = 0
        env = self._build(index, 1)
        if type(env) is SyncVectorEnv:
            return env.envs[0]
        warnings.warn(
            "single envs are needed here, so each env of batched() is built by make(1) and stepped by "
            "itself, which is slower. To step them as a batch, give the whole list, with no other factories, "
            "to ShmVectorEnv, ShmVecEnv, Pool or RolloutCollector.",
            stacklevel=1,
        )
        return SingleEnv(self._shard(env, index))

    def make_block(self, envs: range) -> Block:
        env = self._build(envs.start, len(envs))
        if type(env) is not SyncVectorEnv:
            return BatchedBlock(self._shard(env, envs.start))
        # It is only a loop over single envs, and the loop of `PythonBlock` has none of a shard's limits.
        unused = dict(zip(envs, env.envs, strict=True))

        def build(index: int) -> Any:
            return unused.pop(index) if index in unused else build_as(index, self)

        return PythonBlock([functools.partial(build, index) for index in envs])

    def default_workers(self, num_envs: int, cores: int) -> int:
        """The envs of a batch may share a generator, so only this count is sure to give its own results."""
        return 1

    def _build(self, first: int, count: int) -> Any:
        env = build_as(first, self.make, count)
        if not isinstance(env, VectorEnv):
            raise MismatchError(
                f"make({count}) must return a gymnasium.vector.VectorEnv, but returned a "
                f"{type(env).__name__}. For an EnvPool, use envpool.make_gymnasium; for single envs, pass a "
                "list of factories in place of batched()."
            )
        if env.num_envs != count:
            env.close()
            raise MismatchError(f"make({count}) returned {env.num_envs} envs; build as many as it is given")
        if type(env) is SyncVectorEnv:
            env.closed = True  # Or some versions would close its envs, which we take, when it is collected.
        return env

    def _shard(self, env: Any, first: int) -> Shard:
        with contextlib.ExitStack() as on_error:
            on_error.callback(env.close)
            shard = shard_of(env, first)
            if first:
                shard.follow(lambda: self._build(0, shard.count), first + shard.count <= self.num_envs)
            on_error.pop_all()
        return shard
