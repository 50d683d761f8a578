"""numpy's routines without the Python in front of them, which costs more than they do on small arrays."""

import functools
import importlib
from typing import Any

import numpy as np

#: What `np.clip(array, low, high)` ends in, for a plain array and bounds that are arrays or floats.
clip: Any = importlib.import_module("numpy._core.umath" if np.__version__ >= "2" else "numpy.core.umath").clip

#: The types of `terminated` and `truncated` that fast methods expect.
FLAGS = {bool, np.bool_}


@functools.lru_cache(64, typed=True)
def operand(number: Any, dtype: Any) -> Any:
    """What a ufunc makes of a number beside an array of floats, with which the call takes half as long.

    It must not be zero, since the cache cannot tell its sign.
    """
    return np.array(number, dtype) if type(number) in (float, int) and abs(number) < 6e4 else number
