"""Recognises and reseeds the random generators that a policy or an env may hold."""

import random
import sys
from typing import Any

import numpy as np
from gymnasium import Space, spaces

_FLAT_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def is_generator(value: Any) -> bool:
    """Whether `value` has a random stream of its own, which `reseed` can restart."""
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random, Space)):
        return True
    return (torch := sys.modules.get("torch")) is not None and type(value) is torch.Generator


def reseed(generator: Any, seed: int) -> None:
    """Restart a stream from a seed that is a 64-bit hash."""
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
