"""A worker's global generators: those of `random`, numpy and torch.

Their seeds follow from the state of the trainer's, so a script that seeds those repeats itself; and they
differ for each worker, replacement and pool.
"""

import collections
import contextlib
import gc
import hashlib
import importlib
import os
import pickle
import random
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

_pools: collections.Counter[bytes] = collections.Counter()  # How many were made from each state.
_unseeded: list[np.random.BitGenerator] = []
# In a worker, the states as they are if no env has drawn since it was built.
_untouched: dict[str, bytes] = {}


class GeneratorSeeds:
    def __init__(self) -> None:
        """It draws nothing from the trainer's generators."""
        states, self._roots = _states(), []
        for state in states["random"], states["numpy"], states.get("torch") or os.urandom(16):
            _pools[digest := hashlib.blake2b(state, digest_size=16).digest()] += 1
            self._roots.append((digest, _pools[digest]))

    def apply(self, worker: int, generation: int) -> None:
        """In a worker."""
        _seed((root, worker, generation) for root in self._roots)
        for bits in _unseeded:
            bits.state = type(bits)().state


def watch() -> None:
    """In a worker whose envs are built: from now on, `are_in_use` tells whether anything draws."""
    _untouched.clear()
    _untouched.update(_states())


def are_in_use() -> bool:
    return bool(_untouched) and not _untouched.items() <= _states().items()


def save() -> bytes:
    return pickle.dumps((_states(), are_in_use()))


def load(saved: bytes) -> None:
    states, in_use = pickle.loads(saved)
    random.setstate(pickle.loads(states["random"]))
    np.random.set_state(pickle.loads(states["numpy"]))
    if "torch" in states:
        with contextlib.suppress(ImportError):  # Without torch, no env here draws from it.
            torch = importlib.import_module("torch")  # An env may import it only as it steps.
            torch.set_rng_state(torch.frombuffer(bytearray(states["torch"]), dtype=torch.uint8))
    _watch_unless(in_use)


def branch(saved: Sequence[bytes], first_env: int) -> None:
    """For a worker that holds other envs than any that was saved: seeds that the run has not had yet."""
    root = hashlib.blake2b(b"".join(saved)).digest()
    _seed((root, first_env, name) for name in ("random", "numpy", "torch"))
    _watch_unless(any(pickle.loads(each)[1] for each in saved))


def _watch_unless(in_use: bool) -> None:
    watch()
    if in_use:
        _untouched["random"] = b""


def _states() -> dict[str, bytes]:
    states = {
        "random": pickle.dumps(random.getstate()),
        "numpy": pickle.dumps(np.random.get_state(legacy=False)),
    }
    if torch := sys.modules.get("torch"):
        states["torch"] = torch.get_rng_state().numpy().tobytes()
    return states


def _seed(roots: Iterable[Any]) -> None:
    python, numpy, other = (hashlib.blake2b(repr(root).encode(), digest_size=32).digest() for root in roots)
    random.seed(python)
    np.random.seed(np.frombuffer(numpy, np.uint32))
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(int.from_bytes(other[:7]))


def find_unseeded() -> None:
    """In a template: note the generators that libraries made without a seed, or all its forks would draw
    the same numbers from them."""
    _unseeded[:] = [
        each
        for each in gc.get_objects()
        if issubclass(type(each), np.random.BitGenerator)
        and each is not np.random.get_bit_generator()  # type: ignore[attr-defined]
        and isinstance(entropy := getattr(each.seed_seq, "entropy", None), int)
        and entropy >> 64
    ]
