"""Between numpy and torch. Nothing here imports torch before the user has."""

import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.buffers.tree import Array


def is_torch_module(value: Any) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(value, torch.nn.Module)


def uncompiled(value: Any) -> Any:
    """What `torch.compile` was given, if `value` is a function that it returned; else `value`."""
    marks = vars(value) if type(value) is FunctionType else {}
    # A decorator copies the marks to its own wrapper, but the id then tells.
    if marks.get("_torchdynamo_wrapper_id") != id(value) or marks.get("_torchdynamo_disable"):
        return value
    return uncompiled(marks["_torchdynamo_orig_callable"])


def copy_to_numpy(value: Any) -> Array:
    return np.array(as_array(value))


def assign(weight: Any, value: Any) -> None:
    """Write into an array or a tensor, in place."""
    if is_tensor(weight):
        weight.detach().copy_(sys.modules["torch"].from_numpy(copy_to_numpy(value)))
    else:
        np.copyto(weight, as_array(value) if is_tensor(value) else value, casting="same_kind")


def forward(module: Any, obs: Any, *args: Any, add_batch: bool = False, keep_integers: bool = False) -> Any:
    """`module(obs, *args)` without gradients. `obs` gets the dtype and device of its first float parameter.

    With `keep_integers` only floats take that dtype. Without, signed integers still stay integers for a
    module with an embedding.
    """
    torch = sys.modules["torch"]
    for like in module.parameters():
        if like.is_floating_point():
            break
    else:
        like = torch.empty(0)
    with torch.no_grad():
        return module(_as_tensors(obs, module, like, add_batch, keep_integers), *args)


def _as_tensors(obs: Any, module: Any, like: Any, add_batch: bool, keep_integers: bool) -> Any:
    if not isinstance(obs, np.ndarray):
        how = module, like, add_batch, keep_integers
        if isinstance(obs, Mapping):
            return {key: _as_tensors(part, *how) for key, part in obs.items()}
        if isinstance(obs, tuple):
            return tuple(_as_tensors(part, *how) for part in obs)
        if not isinstance(obs, int | float | np.number | np.bool_ | list) and not is_tensor(obs):
            return obs
    array = np.array(obs, order="C")  # A copy: torch takes neither negative strides nor read-only memory.
    if (kind := array.dtype.kind) == "O":
        return obs
    torch = sys.modules["torch"]
    tensor, dtype = torch.from_numpy(array[None] if add_batch else array), like.dtype
    if kind != "f" and keep_integers:
        dtype = tensor.dtype
    elif kind == "i" and any(isinstance(part, torch.nn.Embedding) for part in module.modules()):
        dtype = torch.int64
    return tensor if tensor.dtype is dtype and like.is_cpu else tensor.to(like.device, dtype)
