"""Each env's own random numbers: a SplitMix64 generator, whose whole state is one word of a record.

Compiled code draws from such a record by the methods below.
"""

import hashlib
import math
import os
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.core.registry import cpu_target
from numba.core.typing.arraydecl import RecordAttribute
from numba.extending import overload_method

from shmvec.buffers.tree import Array

STREAM = np.dtype([("splitmix", np.uint64)], align=True)

_STRIDE = np.uint64(0x9E3779B97F4A7C15)
_FIRST_MIX, _SECOND_MIX = np.uint64(0xBF58476D1CE4E5B9), np.uint64(0x94D049BB133111EB)
_WIDEST_RANGE = 1 << 32


def unseeded_streams(count: int) -> Array:
    return np.frombuffer(bytearray(os.urandom(STREAM.itemsize * count)), STREAM)


def seed_stream(streams: Array, row: int, seed: int) -> None:
    """The seed is hashed, so that it may have any size, and neighbours start far apart."""
    digest = hashlib.blake2b(b"%x" % seed, digest_size=STREAM.itemsize).digest()
    streams["splitmix"][row] = int.from_bytes(digest)


def put_methods_before_fields() -> None:
    """Call this before compiling. numba looks up a record's attribute in the order in which the ways were
    registered, and its look-up of fields raises on any other name. That comes first if anything was compiled
    before this module was imported."""
    typing: Any = cpu_target.typing_context
    typing.refresh()
    typing._attributes[numba.types.Record].sort(key=lambda template: isinstance(template, RecordAttribute))


def _method(name: str) -> Callable[[Any], Any]:
    return overload_method(numba.types.Record, name, jit_options={"forceinline": True})  # type: ignore[call-arg]


def _is_stream(record: Any) -> bool:
    return bool(record.dtype.names == STREAM.names)


@_method("random")
def _random(rng: Any) -> Any:
    def random(rng: Any) -> float:
        rng.splitmix = word = rng.splitmix + _STRIDE
        word = (word ^ (word >> np.uint64(30))) * _FIRST_MIX
        word = (word ^ (word >> np.uint64(27))) * _SECOND_MIX
        word ^= word >> np.uint64(31)
        return float(np.int64(word >> np.uint64(11))) * 2.0**-53

    return random if _is_stream(rng) else None


@_method("uniform")
def _uniform(rng: Any, low: float = 0.0, high: float = 1.0) -> Any:
    def uniform(rng: Any, low: float = 0.0, high: float = 1.0) -> Any:
        return low + (high - low) * rng.random()

    return uniform if _is_stream(rng) else None


@_method("integers")
def _integers(rng: Any, low: int, high: int) -> Any:
    def integers(rng: Any, low: int, high: int) -> int:
        if not 0 < high - low <= _WIDEST_RANGE:
            raise ValueError("rng.integers(low, high) needs low < high <= low + 2**32")
        return low + int((high - low) * rng.random())

    return integers if _is_stream(rng) else None


@_method("normal")
def _normal(rng: Any, loc: float = 0.0, scale: float = 1.0) -> Any:
    def normal(rng: Any, loc: float = 0.0, scale: float = 1.0) -> float:
        radius = math.sqrt(-2.0 * math.log(1.0 - rng.random()))
        return loc + scale * radius * math.cos(2.0 * math.pi * rng.random())

    return normal if _is_stream(rng) else None
