"""Saves torch tensors as arrays, so that those which share memory do so again. torch would pickle copies."""

import sys
from collections.abc import Callable
from typing import Any

from shmvec.envs.snapshots import rebuild


def reduce(tensor: Any, is_held: Callable[[Any], bool]) -> Any:
    """`is_held` tells whether the env reaches an object. A `Parameter` comes here twice: then as its data."""
    if (array := _as_array(tensor)) is not None:
        reduced = rebuild.tensor, (array, tensor.dtype, tensor.requires_grad)
    elif tensor._base is not None and is_held(tensor._base):
        raise TypeError("it is a view of another tensor, and torch would pickle a copy")
    else:
        reduced = tensor.__reduce_ex__(5)
    if tensor.is_leaf and tensor.grad is not None:  # torch leaves it out.
        return *reduced, tensor.grad, None, None, rebuild.set_grad
    return reduced


def _as_array(tensor: Any) -> Any:
    """Its memory. Floats are seen as integers, since numpy lacks some of their types."""
    torch = sys.modules["torch"]
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or vars(tensor):
        return None
    dtype = getattr(torch, f"int{8 * tensor.element_size()}") if tensor.is_floating_point() else tensor.dtype
    try:
        return tensor.detach().view(dtype).numpy()
    except (TypeError, RuntimeError):  # numpy lacks its layout.
        return None
