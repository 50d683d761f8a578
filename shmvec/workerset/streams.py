"""Restarts the generators that a policy holds, so that each worker's copy has streams of its own."""

import io
from typing import Any

import cloudpickle

from shmvec.policy.generators import is_generator, reseed
from shmvec.policy.parts import walk
from shmvec.policy.pickling import reduce_torch
from shmvec.policy.randomness import derive_seed


def reseed_copy(policy: Any, seed: int) -> None:
    """Restart the generators that came along with a policy, or all its copies would explore alike."""
    finder = _GeneratorFinder()
    finder.dump(policy)
    _restart(finder.found, seed)


def reseed_built(policy: Any, seed: int) -> None:
    """The same for those that came about in this process, in a builder or in a module that it imported."""
    _restart({id(held): held for way in walk(policy) if is_generator(held := way[-1].value)}, seed)


def _restart(generators: dict[int, Any], seed: int) -> None:
    for index, generator in enumerate(generators.values()):
        reseed(generator, derive_seed(seed, index))


class _GeneratorFinder(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(io.BytesIO(), 5, buffer_callback=lambda _: None)  # Arrays are not copied.
        self.found: dict[int, Any] = {}

    def persistent_id(self, value: Any) -> int | None:
        if not is_generator(value):
            return None
        self.found[id(value)] = value
        return id(value)

    def reducer_override(self, value: Any) -> Any:
        reduced = reduce_torch(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced
