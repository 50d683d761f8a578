"""What a policy of batches returns: `actions`, or `(actions, {name: array})`."""

from collections.abc import Mapping
from typing import Any

from shmvec.buffers.tree import Array, Tree


def split_answer(answer: Any, tree: Tree) -> tuple[Any, Mapping[Any, Any]]:
    """The actions, which are those of `tree`, and the extras."""
    if not (isinstance(answer, tuple) and len(answer) == 2):
        return answer, {}
    first, second = answer
    match tree.shape:
        # An action may itself be a pair that ends in a dict, and then only its keys tell.
        case "tuple", (_, ("dict", parts)) if (
            isinstance(second, Mapping) and second.keys() == dict(parts).keys()
        ):
            return answer, {}
        case _ if isinstance(second, Mapping):
            return first, second
        # A pair may also be the actions of two envs, but then neither has more axes than one action.
        case "array", _, shape if getattr(first, "ndim", 0) > len(shape):
            raise TypeError(
                "the policy must return actions, or (actions, {name: array}), but returned a pair "
                f"that ends in a {type(second).__name__}; put that in a dict"
            )
    return answer, {}


def transpose_advice(shape: tuple[int, ...], count: int) -> str:
    """For the error about an extra that lacks a row for each of `count` envs. It may be empty."""
    if len(shape) == 3 and shape[0] != count == shape[1]:
        return "; if it is a recurrent state of [layers, envs, size], return state.transpose(0, 1)"
    return ""


def widen_floats(array: Array) -> Array:
    """JAX's bfloat16 and 8-bit floats as float32, which holds them exactly, as `as_array` does for torch."""
    dtype = array.dtype
    return array.astype("float32") if dtype.isbuiltin == 2 and "float" in dtype.name else array
