"""Finds, reads and writes a policy's weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shmvec.layout.actions import as_array, is_tensor
from shmvec.policy.parts import Part, parts, walk
from shmvec.policy.tensors import assign, copy_to_numpy, is_torch_module


def find_weights(policy: Any) -> dict[str, Any]:
    """The arrays and tensors that a policy can reach, themselves and not copies, by dotted name.

    A torch module has those of its `state_dict`, under the same names. Read-only arrays are constants.
    """
    found: dict[str, Any] = {}
    for way in walk(policy, _weighty_parts):
        value = way[-1].value
        if is_tensor(value) or (_is_numeric(value) and value.flags.writeable):
            name = ".".join(filter(None, (f"{part.name}" for part in way)))
            while name in found:
                name += "'"
            found[name] = value
    return found


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"


def _weighty_parts(value: Any) -> Iterable[Part]:
    if is_tensor(value) or _is_numeric(value):
        return ()
    return parts(value.state_dict(keep_vars=True) if is_torch_module(value) else value)


def get_weights(policy: Any) -> Any:
    """A copy of a policy's weights as `{name: array}`, or whatever its own `get_weights` returns."""
    if manages_own_weights(policy):
        return policy.get_weights()
    return {name: copy_to_numpy(weight) for name, weight in find_weights(policy).items()}


def set_weights(policy: Any, weights: Any) -> None:
    """Write what `get_weights` gave into a policy, in place. Weights that do not fit change nothing."""
    if manages_own_weights(policy):
        policy.set_weights(weights)
        return
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of arrays by name, not a {type(weights).__name__}")
    own = find_weights(policy)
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
        assign(weight, weights[name])


def _dtype(weight: Any) -> np.dtype[Any]:
    return as_array(weight.new_empty(0) if is_tensor(weight) else weight).dtype


def manages_own_weights(policy: Any) -> bool:
    return callable(getattr(policy, "get_weights", None)) and callable(getattr(policy, "set_weights", None))
