"""A policy's plain values: a bias kept as a float, an exploration rate, a module's training flag.

They are not weights, since nothing can write into them in place, but a copy that lacked them would act
differently from the policy that is being trained.
"""

from collections.abc import Iterable
from functools import partial
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

from shmvec.policy.jax_values import jit_source
from shmvec.policy.parts import PLAIN, Part, keys_of, parts, walk
from shmvec.policy.referenced_variables import is_library_class
from shmvec.policy.tensors import is_torch_module
from shmvec.policy.torch_policies import TorchPolicy
from shmvec.policy.weights import manages_own_weights

#: The plain values of one policy, by the keys that lead to each.
ScalarState = dict[tuple[Any, ...], Any]

_OPEN_TYPES = dict, list, tuple, SimpleNamespace, FunctionType, MethodType, partial, type, TorchPolicy


def _places(policy: Any) -> dict[tuple[Any, ...], Part]:
    """Each place that a plain value can be written to, whatever it holds now, by the keys that lead there."""
    return {keys_of(way): way[-1] for way in walk(policy, _own_parts) if way[-1].write is not None}


def read_scalars(policy: Any) -> ScalarState:
    places = {} if manages_own_weights(policy) else _places(policy)
    return {path: part.value for path, part in places.items() if isinstance(part.value, PLAIN)}


def write_scalars(policy: Any, scalars: ScalarState) -> list[str]:
    """Returns the names of those that the policy has no place for."""
    places = _places(policy) if scalars else {}
    for path, value in scalars.items():
        if path in places and (write := places[path].write) is not None:
            write(value)
    return [
        f"{path[-1][-1] if type(path[-1]) is tuple else path[-1]}" for path in scalars if path not in places
    ]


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
