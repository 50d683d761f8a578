"""A worker's own state of the global random generators."""

import random
import sys
from typing import Any

import numpy as np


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
        self._python, self._numpy = python, numpy  # type: ignore[assignment]
        torch = sys.modules.get("torch")
        if torch is not None and self._torch is None and self._depth:  # It may be imported at any time.
            self._torch = torch.Generator().manual_seed(self._seed).get_state()
        if torch is not None and self._torch is not None:
            state = torch.get_rng_state()
            torch.set_rng_state(self._torch)
            self._torch = state
