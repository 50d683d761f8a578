"""How a policy is pickled: as cloudpickle does it, and with what that misses of torch and JAX."""

import io
import sys
from collections.abc import Container
from types import FunctionType
from typing import Any

import numpy as np

from shmvec.buffers.actions import is_tensor
from shmvec.buffers.tree import Array
from shmvec.pickling.codec import RequestPickler
from shmvec.pickling.packing import Packer
from shmvec.policy.jax_values import pytree_functions, register_pytree
from shmvec.policy.overlap import keeping_views
from shmvec.policy.tensors import is_torch_module, uncompiled


def reduce_torch(value: Any) -> Any:
    """For a pickler's `reducer_override`. Takes compiled functions, and scripted or parametrized modules."""
    if type(value) is FunctionType and (source := uncompiled(value)) is not value:
        # Compiled code cannot be pickled, and compiling it again for each snapshot would take seconds.
        return NotImplemented if _is_importable(value) else (same, (source,))
    if not is_torch_module(value):
        return NotImplemented
    torch = sys.modules["torch"]
    if isinstance(value, torch.jit.ScriptModule):
        torch.jit.save(value, file := io.BytesIO())
        file.seek(0)
        return torch.jit.load, (file, "cpu")
    if torch.nn.utils.parametrize.is_parametrized(value):
        return object.__new__, (type(value),), vars(value)
    return NotImplemented


def same(value: Any) -> Any:
    """Lets one object be pickled as another."""
    return value


def _is_importable(function: FunctionType) -> bool:
    module = None if function.__module__ == "__main__" else sys.modules.get(function.__module__)
    return getattr(module, function.__qualname__, None) is function


class PolicyPickler(RequestPickler):
    """Writes what `WorkerCodec.loads` reads. A class that goes by value stays a pytree node for JAX."""

    def reducer_override(self, value: Any) -> Any:
        if (reduced := reduce_torch(value)) is NotImplemented:
            reduced = super().reducer_override(value)
        if reduced is NotImplemented or not isinstance(value, type):
            return reduced
        if (functions := pytree_functions(value)) is None or len(reduced) < 6:  # NoneType has no state.
            return reduced
        make, args, state, _, _, set_state = reduced
        return make, args, (set_state, state, functions), None, None, _set_pytree_class_state


def _set_pytree_class_state(cls: type, packed: tuple[Any, ...]) -> None:
    set_state, state, functions = packed
    set_state(cls, state)
    register_pytree(cls, functions)


def pack_with_policies(value: Any, policies: Any, packer: Packer | None = None) -> bytes:
    """As `packer.pack`, for a value that holds `policies`. Arrays that share memory still do once loaded.

    The tensors of the policies are copied even if they are in shared memory, since each worker has its own
    version of the weights. Without a packer everything is copied, as another machine needs.
    """
    (own := _ViewPickler(None, (), None)).dump(policies)
    (survey := _ViewPickler(packer, own.tensors, None)).dump(value)
    pairs = zip(survey.arrays, keeping_views(survey.arrays), strict=True)
    views = {id(array): view for array, view in pairs if view is not array}
    (pickler := _ViewPickler(packer, own.tensors, views)).dump(value)
    if packer is not None:
        packer.code += pickler.code
    return pickler.file.getvalue()


class _ViewPickler(PolicyPickler):
    def __init__(self, packer: Packer | None, copied: Container[int], views: dict[int, Any] | None) -> None:
        """Without `views` it only lists the arrays and tensors, and its pickle is of no use."""
        self.file = io.BytesIO()
        super().__init__(self.file, None if packer is None else packer.enclosures)
        self.arrays: list[Array] = []
        self.tensors: dict[int, Any] = {}
        self._views, self._packer, self._copied = views, packer, copied

    def reducer_override(self, value: Any) -> Any:
        if is_tensor(value):
            self.tensors[id(value)] = value
            if id(value) in self._copied:
                return NotImplemented
        elif type(value) is np.ndarray and not value.dtype.hasobject:
            if self._views is None:
                self.arrays.append(value)
                return tuple, ()
            if id(value) in self._views:
                return self._views[id(value)].__reduce__()
            return NotImplemented if self._packer is None else self._packer.arrays.reduce(value)
        return super().reducer_override(value)
