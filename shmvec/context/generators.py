"""Seeds for a worker's global generators. They follow from the state of the trainer's, so a script that
seeds those repeats itself; and they differ for each worker, replacement and pool."""

import collections
import gc
import hashlib
import os
import pickle
import random
import sys

import numpy as np

_pools: collections.Counter[bytes] = collections.Counter()  # How many were made from each state.
_unseeded: list[np.random.BitGenerator] = []


class GeneratorSeeds:
    def __init__(self) -> None:
        """It draws nothing from the trainer's generators."""
        torch = sys.modules.get("torch")
        states = map(pickle.dumps, (random.getstate(), np.random.get_state(legacy=False)))
        self._roots = []
        for state in *states, torch.get_rng_state().numpy().tobytes() if torch else os.urandom(16):
            _pools[digest := hashlib.blake2b(state, digest_size=16).digest()] += 1
            self._roots.append((digest, _pools[digest]))

    def apply(self, worker: int, generation: int) -> None:
        """In a worker."""
        python, numpy, other = (
            hashlib.blake2b(repr((root, worker, generation)).encode(), digest_size=32).digest()
            for root in self._roots
        )
        random.seed(python)
        np.random.seed(np.frombuffer(numpy, np.uint32))
        if torch := sys.modules.get("torch"):
            torch.default_generator.manual_seed(int.from_bytes(other[:7]))
        for bits in _unseeded:
            bits.state = type(bits)().state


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
