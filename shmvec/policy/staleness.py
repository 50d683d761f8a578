"""Finds what would make a copy of a policy act on old values although its weights are current."""

import functools
import gc
import sys
import warnings
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Mapping
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.ownership import is_library
from shmvec.policy.generators import is_generator
from shmvec.policy.jax_values import clear_traces, is_random_key, jit_source
from shmvec.policy.parts import PLAIN, Part, Way, keys_of, name_of, parts, walk
from shmvec.policy.scalar_state import ScalarState, is_open, read_scalars
from shmvec.policy.tensors import is_torch_module
from shmvec.policy.weights import find_weights, is_array

_CachedFunction = type(functools.cache(len))
_CONTAINERS = list, tuple, deque, dict, set, frozenset
_traced_with: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By jitted function.


class ChangeWarner:
    """Warns, once for each name, of JAX keys, and of changes to other values that workers do not get."""

    def __init__(self) -> None:
        self._first: dict[str, Any] = {}
        self._warned: set[str] = set()

    def check(self, values: Mapping[str, Any], remedy: str) -> None:
        if keys := [name for name in values if name not in self._warned and is_random_key(values[name])]:
            self._warned.update(keys)
            warn_stale(
                keys,
                "is a JAX random key, which is neither reseeded for each copy nor sent by sync_weights",
                "make it where the policy acts, as jax.random.key(np.random.randint(2**31))",
            )
        now = {name: _digest(value) for name, value in values.items() if name not in self._warned}
        if changed := [name for name in now if self._first.setdefault(name, now[name]) != now[name]]:
            self._warned.update(changed)
            warn_stale(changed, "has changed, but cannot be sent to the workers", remedy)


def warn_stale(names: list[str], problem: str, remedy: str) -> None:
    more = f" (and {len(names) - 5} more)" if len(names) > 5 else ""
    warnings.warn(
        f"in the policy, {', '.join(map(repr, names[:5]))}{more} {problem}; {remedy}",
        RuntimeWarning,
        stacklevel=2,
    )


def unsynced_values(policy: Any, weights: Mapping[str, Any], scalars: ScalarState) -> dict[str, Any]:
    """By name, all else that a policy holds. A scalar counts as None, in case something takes its place."""
    synced = set(map(id, weights.values()))
    return {
        _own_name(way): None if keys_of(way) in scalars else value
        for way in walk(policy, _all_parts)
        if id(value := way[-1].value) not in synced and _is_stored(value) and not is_generator(value)
    }


def random_keys(value: Any) -> dict[str, Any]:
    """The JAX keys that `value` holds, by name."""
    return {
        name_of(way): way[-1].value for way in walk(value, _parts_to_arrays) if is_random_key(way[-1].value)
    }


def _own_name(way: Way) -> str:
    """The class of an object, and the parts of a method or a partial, would have the name of their holder."""
    return name_of(way) if way[-1].name != "" else f"{name_of(way)}.{way[-1].key}".lstrip(".")


def _parts_to_arrays(value: Any) -> Iterable[Part]:
    return () if is_array(value) else parts(value)


def _all_parts(value: Any) -> Iterable[Part]:
    """Leaves out what changes by itself: a library's private attributes, and torch's helper objects."""
    if is_array(value) or _is_torch_helper(value):
        return ()
    if is_own_cache(value):
        return (Part(name, name, array) for name, array in cached_weights(value).items())
    if is_open(value):
        return parts(value)
    return (part for part in parts(value) if not f"{part.name}".startswith("_"))


def _is_stored(value: Any) -> bool:
    """False for the results of a forward pass, and a sparse tensor."""
    if is_tensor(value):
        return value.is_leaf and value.layout is sys.modules["torch"].strided and not value.is_meta
    return not _is_torch_helper(value)


def _is_torch_helper(value: Any) -> bool:
    """Whether it is an object of torch's other than a module, such as a distribution."""
    return f"{type(value).__module__}".startswith("torch.") and not is_torch_module(value)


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
    for way in walk(policy, _parts_to_arrays):
        if (source := jit_source(jitted := way[-1].value)) is not None:
            current[source] = [*map(_digest, (find_weights(source) | read_scalars(source)).values())]
            if current[source] != _traced_with.get(source, []):
                clear_traces(jitted)
    _traced_with.update(current)


def _digest(value: Any) -> Any:
    """What to compare of a value, leaving out its parts. That of NaN equals itself."""
    if isinstance(value, (*PLAIN, complex)):
        return repr(value)
    if is_array(value):
        array = np.ascontiguousarray(
            as_array(value.dequantize() if getattr(value, "is_quantized", 0) else value)
        )
        return array.shape, zlib.crc32(array.reshape(-1).view(np.uint8).data)
    if isinstance(value, _CONTAINERS):
        plain = [item for item in value if isinstance(item, PLAIN)]
        return set(plain) if isinstance(value, dict | set | frozenset) else plain
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value)
    if isinstance(value, FunctionType):
        return value.__code__
    return (
        value.__name__ if isinstance(value, type | BuiltinFunctionType | np.ufunc) else type(value).__name__
    )
