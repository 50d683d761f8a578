"""The ways in which a flat vector becomes a policy's weights."""

import functools
import inspect
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.tree import Array
from shmvec.policy.jax_values import is_jax_array
from shmvec.policy.overlap import without_views
from shmvec.policy.staleness import refresh_traces
from shmvec.policy.tensors import assign, is_torch_module
from shmvec.policy.torch_policies import as_policy
from shmvec.policy.weights import find_weights, is_immutable, manages_own_weights, set_weights


def vector_size(policy: Any) -> int | None:
    """How many numbers a policy's weights are. None if it takes them as an argument, and so only it knows."""
    if _takes_vector(policy):
        return None
    weights = _as_list(policy.get_weights() if manages_own_weights(policy) else _trainable(policy))
    if not weights:
        raise TypeError(
            "the policy has no weights for a vector to fill; pass a function `policy(params, obs)`, a torch "
            "module, or a callable that holds float arrays"
        )
    return sum(math.prod(np.shape(weight)) for weight in weights)


def with_vector(policy: Any, vector: Array) -> Callable[[Any], Any]:
    """The policy of one observation that `vector` stands for. This may write into `policy`."""
    if _takes_vector(policy):
        return functools.partial(policy, vector)
    if manages_own_weights(policy):
        own = policy.get_weights()
        policy.set_weights(_shaped_like(own, _cut(vector, _as_list(own))))
    else:
        named = _trainable(policy)
        pieces = dict(zip(named, _cut(vector, _as_list(named)), strict=True))
        if any(map(is_jax_array, named.values())):
            set_weights(policy, find_weights(policy) | pieces)
        else:
            for name, weight in named.items():
                assign(weight, pieces[name])
    refresh_traces(policy)
    return as_policy(policy)


def _takes_vector(policy: Any) -> bool:
    """Whether it needs two arguments."""
    if is_torch_module(policy):
        return False
    try:
        inspect.signature(policy).bind(None)
    except TypeError:
        return True
    except ValueError:  # Compiled code, such as np.dot, which holds no weights of its own.
        return True
    return False


def _trainable(policy: Any) -> dict[str, Any]:
    """Torch parameters if there are any, so that buffers and constants stay; else all writable float arrays,
    each piece of memory once; else all float JAX arrays."""
    found = find_weights(policy).items()
    torch = sys.modules.get("torch")
    if parameters := {name: w for name, w in found if torch and isinstance(w, torch.nn.Parameter)}:
        return parameters
    floats = {name: as_array(w) for name, w in found if not is_immutable(w) and _holds_floats(w)}
    whole = set(map(id, without_views(list(floats.values()))))
    writable = {name: w for name, w in found if name in floats and id(floats[name]) in whole}
    return writable or {name: w for name, w in found if is_jax_array(w) and _holds_floats(w)}


def _holds_floats(weight: Any) -> bool:
    if is_tensor(weight):
        return bool(weight.is_floating_point())
    return bool(weight.dtype.kind == "f" or (is_jax_array(weight) and weight.dtype.name == "bfloat16"))


def _as_list(weights: Any) -> list[Any]:
    if isinstance(weights, Mapping):
        return list(weights.values())
    return list(weights) if isinstance(weights, list | tuple) else [weights]


def _shaped_like(weights: Any, pieces: list[Array]) -> Any:
    if isinstance(weights, Mapping):
        return dict(zip(weights, pieces, strict=True))
    return pieces if isinstance(weights, list | tuple) else pieces[0]


def _cut(vector: Array, weights: list[Any]) -> list[Array]:
    pieces, start = [], 0
    for shape in map(np.shape, weights):
        pieces.append(vector[start : (start := start + math.prod(shape))].reshape(shape))
    return pieces
