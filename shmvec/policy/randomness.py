"""Makes all that an episode or a worker draws at random a function of one seed."""

import functools
import hashlib
import random
import secrets
import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from shmvec.policy.generators import reseed
from shmvec.policy.torch_seeding import seed_torch
from shmvec.workers.options import check_integer

SEED_LIMIT = 1 << 31  #: What the oldest generators, and simulators written in C, can take.
_FIVE_WORDS = struct.Struct("<5Q")


def _hash(*parts: Any) -> tuple[int, ...]:
    return _FIVE_WORDS.unpack_from(hashlib.blake2b(repr(parts).encode()).digest())


def check_seed(seed: Any) -> int:
    """The seed of a whole run. None draws one."""
    return secrets.randbits(63) if seed is None else check_integer("seed", seed, 0)


def derive_seed(*parts: Any) -> int:
    """64 bits, independent of those of any other `parts`. Each part counts by its `repr`."""
    return _hash(*parts)[0]


_first_env_seed = functools.lru_cache(maxsize=16)(derive_seed)


class Streams(NamedTuple):
    """The seeds of one episode."""

    seed: int
    number: int

    @property
    def env_seed(self) -> int:
        """Consecutive from a random start, so that no two episodes of one run share it."""
        return (_first_env_seed(self.seed) + self.number) % SEED_LIMIT

    def seed_of(self, *stream: Any) -> int:
        return derive_seed(*self, *stream)

    def seed_surroundings(self, env: Any, phase: str) -> None:
        """Seed `random`, `np.random`, torch, and the env's spaces."""
        seeds = _hash(*self, phase)
        random.seed(seeds[0])
        np.random.seed(seeds[1] >> 32)
        seed_torch(seeds[2])
        reseed(env.observation_space, seeds[3])
        reseed(env.action_space, seeds[4])


class GlobalStreams:
    """Inside `with`, the generators of `random`, numpy and torch continue from where they last were in it.

    So a worker in the caller's process draws the same whatever the caller draws, and the other way round.
    """

    def __init__(self, seed: int) -> None:
        """`seed` is from `derive_seed`."""
        self._seed, self._depth = seed, 0
        self._states: Any = None  # Of `random` and numpy. Seeding them in place is the cheapest way to begin.
        self._torch: Any = None

    def __enter__(self) -> None:
        if self._depth == 0:
            self._swap(entering=True)
        self._depth += 1  # Last, since no `__exit__` follows an interrupt in here.

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap(entering=False)

    def _swap(self, entering: bool) -> None:
        current = random.getstate(), np.random.get_state()
        if self._states is None:
            random.seed(self._seed)
            np.random.seed(self._seed >> 32)
        else:
            random.setstate(self._states[0])
            np.random.set_state(self._states[1])
        self._states = current
        torch = sys.modules.get("torch")
        if torch is not None and self._torch is None and entering:  # It may be imported at any time.
            self._torch = torch.Generator().manual_seed(self._seed).get_state()
        if torch is not None and self._torch is not None:
            state = torch.get_rng_state()
            torch.set_rng_state(self._torch)
            self._torch = state
