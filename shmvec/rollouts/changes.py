"""Notices that values which a policy holds have changed: by a learner, or by the policy's own calls."""

import contextlib
import functools
import sys
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array, is_tensor
from shmvec.policy.generators import is_generator
from shmvec.policy.jax_values import is_random_key
from shmvec.policy.parts import Part, name_of, parts, walk
from shmvec.policy.weights import is_array


class Changes:
    def __init__(
        self,
        policy: Any,
        is_watched: Callable[[Any], bool] = lambda value: True,
        find: Callable[[Any], dict[str, Any]] | None = None,
    ) -> None:
        """`find(policy)` gives values by name, by default all its arrays, tensors and numbers."""
        self._find = functools.partial(find or _held, policy)
        self._values = {name: value for name, value in self._find().items() if is_watched(value)}
        self._sums = {name: _checksum(value) for name, value in self._values.items()}

    def first(self) -> str | None:
        """The name of a value that is not as it was."""
        values = self._values
        with contextlib.suppress(RuntimeError):  # Another thread may resize a dict that is being searched.
            values = values | self._find()
        for name, checksum in self._sums.items():
            if _checksum(values[name]) != checksum:
                return name
        return None


def is_parameter(tensor: Any) -> bool:
    return isinstance(tensor, sys.modules["torch"].nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _held(policy: Any) -> dict[str, Any]:
    return {
        name_of(way): value
        for way in walk(policy, _parts)
        if isinstance(value := way[-1].value, int | float | np.number) or _is_dense(value)
    }


def _parts(value: Any) -> Iterable[Part]:
    """A policy may refer to its collector, a rollout or a normaliser, which are none of its own state."""
    is_ours = f"{type(value).__module__}".startswith("shmvec.rollouts.")
    return () if is_ours or is_array(value) or is_generator(value) else parts(value)


def _is_dense(value: Any) -> bool:
    if is_tensor(value):
        return value.layout is sys.modules["torch"].strided and not (value.is_meta or value.is_quantized)
    return is_array(value) and not is_random_key(value)


def _checksum(value: Any) -> int:
    return zlib.crc32(as_array(value).tobytes() if is_array(value) else repr(value).encode())
