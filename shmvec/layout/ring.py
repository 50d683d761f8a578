"""The ring: slots that each hold one step of every env, and the leases that make them safe to hand out."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmvec.ipc.descriptors import Descriptor
from shmvec.layout.arena import Arena
from shmvec.layout.tree import Array, Tree


class Slot(NamedTuple):
    """Views of one slot, each [N, ...]. `obs` has an entry for each leaf, None if it has no fixed size."""

    obs: list[Any]
    rewards: Array  #: float64
    terminated: Array  #: bool
    truncated: Array  #: bool


class Ring:
    """Arrays of shape [depth, N, ...]: "rewards", "terminated", "truncated", and the observation's
    leaves, which go by their index in the tree."""

    def __init__(self, tree: Tree, num_envs: int, depth: int, descriptor: Descriptor | None = None) -> None:
        rows = (depth, num_envs)
        fields: dict[Any, Any] = {
            index: ((*rows, *leaf.shape), leaf.dtype)
            for index, leaf in enumerate(tree.leaves)
            if leaf.dtype is not None
        }
        fields |= {"rewards": (rows, np.float64), "terminated": (rows, bool), "truncated": (rows, bool)}
        self.arena = Arena(fields, f"a ring of {depth} steps of {num_envs} envs", descriptor)
        self.depth = depth
        self._leaves = [None if leaf.dtype is None else self.arena[i] for i, leaf in enumerate(tree.leaves)]

    def slot(self, index: int) -> Slot:
        obs = [None if leaf is None else leaf[index] for leaf in self._leaves]
        arena = self.arena
        return Slot(obs, arena["rewards"][index], arena["terminated"][index], arena["truncated"][index])

    def lender(self, name: Any, slots: int | slice) -> Callable[[], Array]:
        """A function that makes arrays equal to `arena[name][slots]`, fit for a `Lease`.

        They stand directly on the mapping. numpy points a view's `.base` at the first array that
        is not itself a view, so only such an array is kept alive by everything derived from it.
        """
        whole = self.arena[name]
        first = slots if isinstance(slots, int) else slots.indices(self.depth)[0]
        offset = self.arena.offsets[name] + first * whole.strides[0]
        shape, dtype, memory = whole[slots].shape, whole.dtype, self.arena.memory
        make: Any = np.ndarray
        return functools.partial(make, shape, dtype, memory, offset)


class Lease:
    """Knows whether the caller can still reach any array that was lent under it."""

    def __init__(self) -> None:
        self._lent: list[weakref.ref[Array]] = []
        self.retired = False  #: It was held at a fork. The child may read it at any time from then on.
        _leases.add(self)

    def lend(self, array: Array) -> Array:
        self._lent.append(weakref.ref(array))
        return array

    def is_free(self) -> bool:
        for reference in self._lent:
            if reference() is not None:
                return False
        self._lent.clear()
        return not self.retired


_leases: weakref.WeakSet[Lease] = weakref.WeakSet()


def _retire_held() -> None:
    for lease in list(_leases):
        lease.retired = lease.retired or any(reference() is not None for reference in lease._lent)


os.register_at_fork(before=_retire_held)
