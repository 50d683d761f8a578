"""Proves that an episode left a copy of a policy as it was, which is much cheaper than making another."""

import functools
import operator
from collections import OrderedDict
from collections.abc import Iterable
from itertools import chain
from types import MethodType
from typing import Any

import numpy as np

from shmvec.buffers.actions import is_tensor
from shmvec.policy.jax_values import is_jax_array, jit_source

_MOST_BYTES = 1 << 20  # Beyond this, comparing weights costs more than copying them.
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype)
_tensor_state = operator.attrgetter("requires_grad", "shape", "dtype")


class Watch:
    """Records all state under `roots`. If some of it cannot be inspected, it always reports a change."""

    def __init__(self, roots: Iterable[Any], code: Iterable[Any]) -> None:
        """The functions, classes and modules in `code` count as constants."""
        self._instances: list[Any] = []
        self._dicts: list[Any] = []
        self._collections: list[Any] = []
        self._arrays: list[Any] = []
        self._tensors: list[Any] = []
        self._noted = self._look() if self._find(list(roots), set(map(id, code))) else None

    def unchanged(self) -> bool:
        if self._noted is None:
            return False
        (objects, facts), (objects_before, facts_before) = self._look(), self._noted
        return facts == facts_before and all(map(operator.is_, objects, objects_before))

    def _look(self) -> tuple[list[Any], list[Any]]:
        """Objects that must stay the very same, and facts that must stay equal."""
        objects = [
            *chain.from_iterable(filter(None, self._collections)),  # A torch module has many empty ones.
            *chain.from_iterable(map(dict.values, self._dicts)),
            *map(vars, self._instances),
            *(tensor.grad for tensor in self._tensors),
        ]
        facts = [
            *map(len, self._collections),
            *((array.tobytes(), array.shape, array.dtype) for array in self._arrays),
            *((tensor.data_ptr(), tensor.stride(), _tensor_state(tensor)) for tensor in self._tensors),
        ]
        return objects, facts

    def _find(self, todo: list[Any], seen: set[int]) -> bool:
        while todo:
            value = todo.pop()
            if id(value) in seen or (isinstance(value, _IMMUTABLE) and not hasattr(value, "__dict__")):
                continue
            seen.add(id(value))
            if (parts := self._note(value)) is None:
                return False
            todo += parts
        return sum(array.nbytes for array in self._arrays) <= _MOST_BYTES

    def _note(self, value: Any) -> Iterable[Any] | None:
        """What `value` refers to, or None if it has state that cannot be seen."""
        kind = type(value)
        if kind is dict or kind is OrderedDict:
            self._dicts += [value] if value else []
            self._collections.append(value)
            return *value, *value.values()
        if kind is list or kind is set:
            self._collections.append(value)
            return tuple(value)
        if kind is tuple or kind is frozenset:
            return tuple(value)
        if kind is slice:
            return value.start, value.stop, value.step
        if is_jax_array(value) or kind.__module__ == "jax._src.pjit":  # The latter are `jit`'s options.
            return ()
        if (source := jit_source(value)) is not None:
            return (source,)
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is functools.partial:
            return value.func, value.args, value.keywords, vars(value)
        if kind is np.ndarray and not value.dtype.hasobject:
            self._arrays.append(value)
            return ()
        if is_tensor(value) and value.is_leaf:
            try:
                self._arrays.append(value.detach().numpy())
            except (TypeError, RuntimeError):
                return None
            self._tensors.append(value)
        elif is_tensor(value) or not _is_plain(kind):
            return None
        self._instances.append(value)
        return (vars(value),)


def _is_plain(kind: type) -> bool:
    """Whether its instances have no state but their `__dict__`: no slots, and no fields in C."""
    layout = kind.__basicsize__, kind.__itemsize__, kind.__dictoffset__, kind.__weakrefoffset__
    return layout == (Watch.__basicsize__, 0, Watch.__dictoffset__, Watch.__weakrefoffset__)
