"""JAX's arrays, pytrees and jitted functions. Nothing here imports JAX before the user has."""

import importlib
import sys
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array

JITTED_TYPE = "PjitFunction"  #: The name of what `jax.jit` returns. JAX does not export the class.


def is_jax_array(value: Any) -> bool:
    return (jax := sys.modules.get("jax")) is not None and isinstance(value, jax.Array)


def is_random_key(value: Any) -> bool:
    """Whether this is a JAX array of keys: from `jax.random.key`, or pairs of uint32 from `PRNGKey`."""
    return is_jax_array(value) and (
        not isinstance(value.dtype, np.dtype) or (value.dtype == np.uint32 and value.shape[-1:] == (2,))
    )


def is_pytree_node(value: Any) -> bool:
    return (jax := sys.modules.get("jax")) is not None and not jax.tree_util.all_leaves([value])


def pytree_functions(cls: type) -> tuple[Any, Any] | None:
    """How JAX flattens and unflattens this class, if it is registered as a pytree node."""
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)
    return None if entry is None else (entry.to_iter, entry.from_iter)


def register_pytree(cls: type, functions: tuple[Any, Any]) -> None:
    if pytree_functions(cls) is None:
        importlib.import_module("jax").tree_util.register_pytree_node(cls, *functions)


def on_device_of(array: Any, values: Array) -> Any:
    """`values` as a JAX array that is placed as `array` is."""
    return sys.modules["jax"].device_put(values, array.sharding if array.committed else None)


def jit_source(value: Any) -> Any:
    """The function that `jax.jit` was given, if it returned `value`; else None."""
    return value.__getstate__()["fun"] if type(value).__name__ == JITTED_TYPE else None


def clear_traces(jitted: Any) -> None:
    vars(jitted).setdefault("_fun", jit_source(jitted))  # JAX needs this here, but leaves it out of a pickle.
    jitted.clear_cache()
