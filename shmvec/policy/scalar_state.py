"""A policy's plain values: a bias kept as a float, an exploration rate, a module's training flag.

They are not weights, since nothing can write into them in place, but a copy that lacked them would act
differently from the policy that is being trained.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from shmvec.policy.parts import PLAIN, Part, parts, walk
from shmvec.policy.referenced_variables import is_library_class
from shmvec.policy.tensors import is_torch_module
from shmvec.policy.torch_policies import TorchPolicy
from shmvec.policy.weights import manages_own_weights

#: The plain values of one policy, by the keys that lead to each.
ScalarState = dict[tuple[Any, ...], Any]

_OPEN_TYPES = dict, list, tuple, SimpleNamespace, FunctionType, MethodType, partial, type, TorchPolicy


def read_scalars(policy: Any) -> ScalarState:
    if manages_own_weights(policy):
        return {}
    return {path: value for path, value, _ in _places(policy) if isinstance(value, PLAIN)}


def write_scalars(policy: Any, scalars: ScalarState) -> None:
    if scalars:
        for path, _, write in list(_places(policy)):
            if path in scalars:
                write(scalars[path])


def _places(policy: Any) -> Iterator[tuple[tuple[Any, ...], Any, Callable[[Any], None]]]:
    for way in walk(policy, _own_parts):
        if (write := way[-1].write) is not None:
            yield tuple(part.key for part in way), way[-1].value, write


def _own_parts(value: Any) -> Iterable[Part]:
    """Those of the user's own code and objects, and of torch modules. A library's state is its own affair."""
    if isinstance(value, _OPEN_TYPES) or is_torch_module(value) or not is_library_class(type(value)):
        return (part for part in parts(value) if _travels(part.key))
    return ()


def _travels(key: Any) -> bool:
    """Whether a copy of this key in another process is sure to equal it."""
    return all(map(_travels, key)) if type(key) is tuple else isinstance(key, PLAIN)


class ScalarTracker:
    """Tells which plain values of the local policy its copies are to take."""

    def __init__(self, policy: Any) -> None:
        # Floats may be initial weights, drawn at random. The others may describe the machine that built the
        # policy, so they travel only once they have been changed.
        self._untouched = {
            path: value
            for path, value in read_scalars(policy).items()
            if not isinstance(value, float | np.floating)
        }

    def read(self, policy: Any) -> ScalarState:
        now = read_scalars(policy)
        self._untouched = {
            path: value for path, value in self._untouched.items() if (path, value) in now.items()
        }
        return {path: value for path, value in now.items() if path not in self._untouched}
