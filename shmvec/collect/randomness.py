"""Makes all that an episode draws at random a function of a seed and the episode's number."""

import contextlib
import functools
import hashlib
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

_SEED_LIMIT = 1 << 31  # What the oldest generators, and simulators written in C, can take.
_FLAT_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
_FIVE_WORDS = struct.Struct("<5Q")


def _hash(*parts: Any) -> tuple[int, ...]:
    return _FIVE_WORDS.unpack_from(hashlib.blake2b(repr(parts).encode()).digest())


@functools.lru_cache(maxsize=16)
def _first_env_seed(seed: int) -> int:
    return _hash(seed)[0]


class Streams(NamedTuple):
    """The seeds of one episode."""

    seed: int
    number: int

    @property
    def env_seed(self) -> int:
        """Consecutive from a random start, so that no two episodes of one run share it."""
        return (_first_env_seed(self.seed) + self.number) % _SEED_LIMIT

    def seed_of(self, *stream: Any) -> int:
        """64 bits, independent of those of any other stream, episode or seed."""
        return _hash(*self, *stream)[0]

    def seed_surroundings(self, env: Any, phase: str) -> None:
        """Seed `random`, `np.random`, torch if it is loaded, and the env's spaces."""
        seeds = _hash(*self, phase)
        random.seed(seeds[0])
        np.random.seed(seeds[1] >> 32)
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(seeds[2])
        reseed(env.observation_space, seeds[3])
        reseed(env.action_space, seeds[4])


def is_generator(value: Any) -> bool:
    """Whether `value` has a random stream of its own, which `reseed` can restart."""
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, Space)):
        return True
    return (torch := sys.modules.get("torch")) is not None and type(value) is torch.Generator


def reseed(generator: Any, seed: int) -> None:
    """Restart a stream from one of `Streams.seed_of`."""
    if type(generator) in _FLAT_SPACES:
        generator = generator.np_random
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        if type(bits) is np.random.PCG64:  # The seed is a hash already, so numpy's slow mixing adds nothing.
            state: Any = {"state": seed << 64 | seed, "inc": seed << 1 | 1}
            bits.state = {"bit_generator": "PCG64", "state": state, "has_uint32": 0, "uinteger": 0}
        else:
            bits.state = type(bits)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed >> 32)


@contextlib.contextmanager
def keep_global_streams() -> Iterator[None]:
    """Undo `seed_surroundings` afterwards, for episodes that run in the caller's own process."""
    torch = sys.modules.get("torch")
    states = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        if torch:
            torch.set_rng_state(states[2])
