"""A policy's plain values: a bias kept as a float, an exploration rate, a module's training flag.

They are not weights, since nothing can write into them in place, but a copy that lacked them would act
differently from the policy that is being trained.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from shmvec.collect.reach import is_library, variables
from shmvec.collect.torch_policies import TorchPolicy
from shmvec.collect.weights import is_torch_module, manages_own_weights

#: The plain values of one policy, by the names that lead to each.
Knobs = dict[tuple[Any, ...], Any]

_PLAIN = bool, int, float, str, NoneType, enum.Enum, np.number, np.bool_


class Slot(NamedTuple):
    path: tuple[Any, ...]
    value: Any
    write: Callable[[Any], None] | None


def slots(policy: Any) -> Iterator[Slot]:
    """All that a policy holds in the user's own code and objects, and in torch modules."""
    due, seen = [Slot((), policy, None)], {}
    while due:
        yield (slot := due.pop())
        if not isinstance(slot.value, _PLAIN) and id(slot.value) not in seen:
            seen[id(slot.value)] = slot.value
            due += (Slot((*slot.path, name), part, write) for name, part, write in _parts(slot.value))


def _parts(value: Any) -> Iterator[tuple[Any, Any, Callable[[Any], None] | None]]:
    if isinstance(value, dict):
        for key, part in value.items():
            if type(key) in (str, int):
                yield key, part, functools.partial(operator.setitem, value, key)
    elif isinstance(value, list | tuple):  # Numbers in these are mostly histories, which can be long.
        yield from ((k, part, None) for k, part in enumerate(value) if not isinstance(part, _PLAIN))
    elif isinstance(value, MethodType):
        yield from (("self", value.__self__, None), ("function", value.__func__, None))
    elif isinstance(value, functools.partial):
        yield from ((name, getattr(value, name), None) for name in ("func", "args", "keywords"))
    elif isinstance(value, FunctionType | type):
        for variable, part in variables(value):  # A class and its base may each have one of a name.
            owner = getattr(variable.owner, "__qualname__", variable.owner.__name__)
            yield (owner, variable.kind, variable.name), part, variable.set
    elif not isinstance(value, ModuleType) and (
        isinstance(value, SimpleNamespace | TorchPolicy)
        or is_torch_module(value)
        or not is_library(type(value).__module__)
    ):
        yield from _parts(getattr(value, "__dict__", None))
        yield "__class__", type(value), None


def read_knobs(policy: Any) -> Knobs:
    if manages_own_weights(policy):
        return {}
    return {path: value for path, value, write in slots(policy) if write and isinstance(value, _PLAIN)}


def write_knobs(policy: Any, knobs: Knobs) -> None:
    if knobs:
        for path, _, write in list(slots(policy)):
            if write and path in knobs:
                write(knobs[path])


class KnobWatch:
    """Tells which plain values of the local policy its copies are to take."""

    def __init__(self, policy: Any) -> None:
        # Floats may be initial weights, drawn at random. The others may describe the machine that built the
        # policy, so they travel only once they have been changed.
        self._untouched = {
            path: value
            for path, value in read_knobs(policy).items()
            if not isinstance(value, float | np.floating)
        }

    def read(self, policy: Any) -> Knobs:
        now = read_knobs(policy)
        self._untouched = {
            path: value for path, value in self._untouched.items() if (path, value) in now.items()
        }
        return {path: value for path, value in now.items() if path not in self._untouched}
