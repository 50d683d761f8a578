"""A policy's plain values: a bias kept as a float, an exploration rate, a module's training flag.

They are not weights, since nothing can write into them in place, but a copy that lacked them would act
differently from the policy that is being trained.
"""

from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from shmvec.policy.jax_values import jit_source
from shmvec.policy.parts import PLAIN, Part, Way, keys_of, parts, walk
from shmvec.policy.referenced_variables import is_library_class
from shmvec.policy.tensors import is_torch_module
from shmvec.policy.torch_policies import TorchPolicy
from shmvec.policy.weights import manages_own_weights

#: The plain values of one policy, by the keys that lead to each.
ScalarState = dict[tuple[Any, ...], Any]

_OPEN_TYPES = dict, list, tuple, SimpleNamespace, FunctionType, MethodType, partial, type, TorchPolicy


def find_scalars(policy: Any) -> dict[tuple[Any, ...], Way]:
    """Each place that a plain value can be written to, whatever it holds now, by the keys that lead there."""
    return {keys_of(way): way for way in walk(policy, _own_parts) if way[-1].write is not None}


def read_scalars(policy: Any) -> ScalarState:
    found = {} if manages_own_weights(policy) else find_scalars(policy)
    return {path: way[-1].value for path, way in found.items() if isinstance(way[-1].value, PLAIN)}


def write_scalars(policy: Any, scalars: ScalarState) -> list[tuple[Any, ...]]:
    """Returns the paths that the policy lacks."""
    found = find_scalars(policy) if scalars else {}
    for path, value in scalars.items():
        if path in found and (write := found[path][-1].write) is not None:
            write(value)
    return [path for path in scalars if path not in found]


def is_open(value: Any) -> bool:
    """Whether its plain values are synced: it is code, a container, a torch module, or the user's own."""
    if isinstance(value, _OPEN_TYPES) or is_torch_module(value) or jit_source(value) is not None:
        return True
    return not is_library_class(type(value))


def _own_parts(value: Any) -> Iterable[Part]:
    return (part for part in parts(value) if _travels(part.key)) if is_open(value) else ()


def _travels(key: Any) -> bool:
    """Whether a copy of this key in another process is sure to equal it."""
    return all(map(_travels, key)) if type(key) is tuple else isinstance(key, PLAIN)
