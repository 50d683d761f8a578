"""numpy's routines without the Python in front of them, which costs more than they do on small arrays."""

import importlib
from typing import Any

import numpy as np

#: What `np.clip(array, low, high)` ends in, for a plain array and bounds that are arrays or floats.
clip: Any = importlib.import_module("numpy._core.umath" if np.__version__ >= "2" else "numpy.core.umath").clip

#: The types of `terminated` and `truncated` that fast methods expect.
FLAGS = {bool, np.bool_}
