"""Finds what would make a copy of a policy act on old values although its weights are current."""

import functools
import gc
import sys
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.ownership import is_library
from shmvec.policy.jax_values import clear_traces, is_jax_array, jit_source
from shmvec.policy.parts import PLAIN, Part, keys_of, name_of, parts, walk
from shmvec.policy.scalar_state import ScalarState, is_open, read_scalars
from shmvec.policy.tensors import is_torch_module
from shmvec.policy.weights import find_weights, is_array

_CachedFunction = type(functools.cache(len))
_traced_with: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By jitted function.


class ChangeWarner:
    """Warns, once for each name, when a value that workers do not get has changed."""

    def __init__(self, remedy: str) -> None:
        self._remedy = remedy
        self._first: dict[str, Any] = {}
        self._warned: set[str] = set()

    def check(self, values: Mapping[str, Any]) -> None:
        now = {name: _digest(value) for name, value in values.items() if name not in self._warned}
        if changed := [
            name for name, digest in now.items() if self._first.setdefault(name, digest) != digest
        ]:
            self._warned.update(changed)
            warn_stale(changed, "has changed, but cannot be sent to the workers", self._remedy)


def warn_stale(names: list[str], problem: str, remedy: str) -> None:
    more = f" (and {len(names) - 5} more)" if len(names) > 5 else ""
    warnings.warn(
        f"in the policy, {', '.join(map(repr, names[:5]))}{more} {problem}; {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


def unsynced_values(policy: Any, scalars: ScalarState) -> dict[str, Any]:
    """By name, the numbers and arrays of a policy that are neither weights nor scalar state."""
    weights = set(map(id, find_weights(policy).values()))
    found: dict[str, Any] = {}
    for way in walk(policy, _all_parts):
        if isinstance(value := way[-1].value, PLAIN):
            if keys_of(way) not in scalars:
                found[name_of(way)] = value
        elif isinstance(value, list | tuple | deque):
            found[name_of(way)] = [item for item in value if isinstance(item, PLAIN)]
        elif is_array(value) and id(value) not in weights and _is_stored(value):
            found[name_of(way)] = value
    return found


def _all_parts(value: Any) -> Iterable[Part]:
    """Leaves out what changes by itself: a library's private attributes, and torch's helper objects."""
    if is_array(value) or (f"{type(value).__module__}".startswith("torch.") and not is_torch_module(value)):
        return ()
    if is_own_cache(value):
        return (Part(name, name, array) for name, array in cached_weights(value).items())
    if is_open(value):
        # Most of a torch module's attributes are empty dicts of hooks.
        return (part for part in parts(value) if not isinstance(part.value, dict) or part.value)
    return (part for part in parts(value) if not f"{part.name}".startswith("_"))


def _is_stored(array: Any) -> bool:
    """False for the result of a forward pass, a sparse tensor, and a JAX random key."""
    if is_tensor(array):
        return array.is_leaf and array.layout is sys.modules["torch"].strided and not array.is_meta
    return not is_jax_array(array)


def is_own_cache(value: Any) -> bool:
    """Whether this is a function of the user's under `functools.cache`. Each worker fills its own."""
    return type(value) is _CachedFunction and not is_library(value.__module__)


def cached_weights(function: Any) -> dict[str, Any]:
    results = [each for each in gc.get_referents(function) if each is not function.__wrapped__]
    weights = find_weights(results).values()
    return {f"{function.__name__}()[{index}]": weight for index, weight in enumerate(weights)}


def refresh_traces(policy: Any) -> None:
    """Make JAX trace a jitted function again if the values that it refers to have changed.

    A trace holds as constants all that the function does not take as arguments.
    """
    if "jax" not in sys.modules:
        return
    current = {}
    for way in walk(policy, lambda value: () if is_array(value) else parts(value)):
        if (source := jit_source(jitted := way[-1].value)) is not None:
            current[source] = [*map(_digest, (find_weights(source) | read_scalars(source)).values())]
            if current[source] != _traced_with.get(source, []):
                clear_traces(jitted)
    _traced_with.update(current)


def _digest(value: Any) -> Any:
    """What to compare for an array, a plain value or a list of plain values. That of NaN equals itself."""
    if not is_array(value):
        return value if isinstance(value, list) else repr(value)
    array = np.ascontiguousarray(as_array(value.dequantize() if getattr(value, "is_quantized", 0) else value))
    return array.shape, zlib.crc32(array.reshape(-1).view(np.uint8).data)
