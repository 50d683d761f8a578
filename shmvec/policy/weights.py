"""Finds, reads and writes a policy's weights.

Tensors and writable arrays are written in place. JAX arrays and read-only arrays are *immutable*: a new
array takes their place.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.policy.jax_values import is_jax_array, is_pytree_node, is_random_key, on_device_of
from shmvec.policy.parts import Part, Way, keys_of, name_of, parts, replace, walk
from shmvec.policy.tensors import assign, copy_to_numpy, is_torch_module


def is_array(value: Any) -> bool:
    """Whether this is a tensor, or a numpy or JAX array of numbers."""
    if isinstance(value, np.ndarray):  # ml_dtypes has JAX's bfloat16.
        return value.dtype.kind in "biufc" or value.dtype.type.__module__ == "ml_dtypes"
    return is_tensor(value) or is_jax_array(value)


def is_immutable(weight: Any) -> bool:
    return not weight.flags.writeable if isinstance(weight, np.ndarray) else not is_tensor(weight)


def find_weights(policy: Any) -> dict[str, Any]:
    """The arrays and tensors that a policy can reach, themselves and not copies, by dotted name.

    A torch module has those of its `state_dict`, under the same names.
    """
    return {name: way[-1].value for name, way in _find(policy).items()}


def _find(policy: Any) -> dict[str, Way]:
    """An immutable weight has a name for each place that holds it. After `target = params` both names lead
    to the same arrays, but the next update gives only one of them new ones."""
    found: dict[str, Way] = {}
    repeat: set[int] = set()
    for way in walk(policy, _weighty_parts, repeat):
        # A copy's random key stays its own, or all copies would draw alike after each sync.
        if not is_array(value := way[-1].value) or is_random_key(value):
            continue
        name = name_of(way)
        while name in found:
            name += "'"
        found[name] = way
        if is_immutable(value):
            repeat.update((id(value), *(id(part.value) for part in way[1:] if _is_container(part.value))))
    return found


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple) or is_pytree_node(value)


def _weighty_parts(value: Any) -> Iterable[Part]:
    if is_array(value):
        return ()
    return parts(value.state_dict(keep_vars=True) if is_torch_module(value) else value)


def get_weights(policy: Any) -> Any:
    """A copy of a policy's weights as `{name: array}`, or of what its own `get_weights` returns."""
    if manages_own_weights(policy):
        return copy.deepcopy(policy.get_weights())  # It mostly returns the live arrays, as `state_dict` does.
    return {name: copy_to_numpy(weight) for name, weight in find_weights(policy).items()}


def set_weights(policy: Any, weights: Any) -> None:
    """Write what `get_weights` gave into a policy. Weights that do not fit change nothing."""
    if manages_own_weights(policy):
        policy.set_weights(weights)
        return
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of arrays by name, not a {type(weights).__name__}")
    ways = _find(policy)
    own = {name: way[-1].value for name, way in ways.items()}
    immutable = {name: ways[name] for name, weight in own.items() if is_immutable(weight)}
    if immutable.keys().isdisjoint(weights):  # As in weights that version 0.1 saved.
        own, immutable = {name: weight for name, weight in own.items() if name not in immutable}, {}
    tied = policy.state_dict().keys() if is_torch_module(policy) else ()  # Further names of one tensor.
    missing = [name for name in own if name not in weights]
    unknown = [name for name in weights if name not in own and name not in tied]
    if missing or unknown:
        raise ValueError(f"the weights do not fit the policy: missing {missing}, unknown {unknown}")
    for name, weight in own.items():
        if (shape := tuple(np.shape(weights[name]))) != tuple(weight.shape):
            raise ValueError(f"weight {name!r} has shape {shape}, but the policy's has {tuple(weight.shape)}")
        if not np.can_cast(given := _dtype(weights[name]), _dtype(weight), "same_kind"):
            raise ValueError(
                f"weight {name!r} holds {given} values, which the policy's {weight.dtype} cannot"
            )
    for name, weight in own.items():
        if name not in immutable:
            assign(weight, weights[name])
    _replace_immutable(policy, immutable, weights)


def _replace_immutable(policy: Any, ways: Mapping[str, Way], weights: Mapping[str, Any]) -> None:
    places = {(id(part.value), keys_of(way[:n])) for way in ways.values() for n, part in enumerate(way, 1)}
    shared = {holder for holder, count in Counter(holder for holder, _ in places).items() if count > 1}
    for name, way in ways.items():
        old = way[-1].value
        new = np.array(as_array(weights[name]), old.dtype)
        if new.tobytes() == np.asarray(old).tobytes():
            continue  # So a read-only view of a writable weight stays a view of it.
        new.flags.writeable = False
        try:
            replace(policy, keys_of(way[1:]), on_device_of(old, new) if is_jax_array(old) else new, shared)
        except TypeError as error:
            raise TypeError(
                f"weight {name!r} is immutable, and cannot be replaced: {error}. Give the policy "
                "get_weights() and set_weights(weights)"
            ) from error


def _dtype(weight: Any) -> np.dtype[Any]:
    if is_jax_array(weight):
        weight = np.empty(0, weight.dtype)
    return as_array(weight.new_empty(0) if is_tensor(weight) else weight).dtype


def manages_own_weights(policy: Any) -> bool:
    return callable(getattr(policy, "get_weights", None)) and callable(getattr(policy, "set_weights", None))
