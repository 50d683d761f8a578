"""Gives each worker random streams of its own."""

import io
import random
import sys
from typing import Any

import cloudpickle
import numpy as np

from shmvec.collect.randomness import is_generator, reseed
from shmvec.collect.workers.knobs import slots


def reseed_copy(policy: Any, seed: int) -> None:
    """Restart the generators that came along with a policy, or all its copies would explore alike."""
    finder = _GeneratorFinder()
    finder.dump(policy)
    _restart(finder.found, seed)


def reseed_built(policy: Any, seed: int) -> None:
    """The same for those that came about in this process, in a builder or in a module that it imported."""
    _restart({id(slot.value): slot.value for slot in slots(policy) if is_generator(slot.value)}, seed)


def _restart(generators: dict[int, Any], seed: int) -> None:
    seeds = random.Random(seed)
    for generator in generators.values():
        reseed(generator, seeds.getrandbits(63))


class _GeneratorFinder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 5, buffer_callback=lambda _: None)  # Arrays are not copied.
        self.found: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not is_generator(value):
            return None
        self.found[id(value)] = value
        return id(value)


class RandomStreams:
    """Inside `with`, the generators of `random`, numpy and torch continue from where they last were in it.

    So the local worker draws the same numbers whatever the trainer draws, and the other way round.
    """

    def __init__(self, seed: int) -> None:
        self._seed, self._depth = seed, 0
        self._python, self._numpy = random.Random(seed).getstate(), np.random.RandomState(seed).get_state()
        self._torch: Any = None

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._swap()

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._swap()

    def _swap(self) -> None:
        python, numpy = random.getstate(), np.random.get_state()
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        self._python, self._numpy = python, numpy
        torch = sys.modules.get("torch")
        if torch is not None and self._torch is None and self._depth:  # It may be imported at any time.
            self._torch = torch.Generator().manual_seed(self._seed).get_state()
        if torch is not None and self._torch is not None:
            state = torch.get_rng_state()
            torch.set_rng_state(self._torch)
            self._torch = state
