"""The ring: slots that each hold one step of every env, and the leases that make them safe to hand out."""

import os
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from shmvec.buffers.arena import Arena
from shmvec.buffers.tree import Array, Tree
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.mapping import Mapping


class Slot(NamedTuple):
    """Views of one slot, each [N, ...]. `obs` has an entry for each leaf, None if it has no fixed size."""

    obs: list[Any]
    rewards: Array  #: float64. It has more axes if there is room for vector rewards.
    terminated: Array  #: bool
    truncated: Array  #: bool


class Ring:
    """Arrays of shape [depth, N, ...]: "rewards", "terminated", "truncated", and the observation's
    leaves, which go by their index in the tree."""

    def __init__(
        self,
        tree: Tree,
        num_envs: int,
        depth: int,
        descriptor: Descriptor | None = None,
        reward_shape: tuple[int, ...] = (),
    ) -> None:
        rows = (depth, num_envs)
        fields: dict[Any, Any] = {
            index: ((*rows, *leaf.shape), leaf.dtype)
            for index, leaf in enumerate(tree.leaves)
            if leaf.dtype is not None
        }
        fields["rewards"] = (*rows, *reward_shape), np.float64
        fields |= {"terminated": (rows, bool), "truncated": (rows, bool)}
        self.arena = Arena(fields, f"a ring of {depth} steps of {num_envs} envs", descriptor)
        self.depth = depth
        self._leaves = [None if leaf.dtype is None else self.arena[i] for i, leaf in enumerate(tree.leaves)]

    def slot(self, index: int | tuple[slice, slice]) -> Slot:
        """With slices of the slots and the envs, the views are [depth, n, ...]."""
        obs = [None if leaf is None else leaf[index] for leaf in self._leaves]
        arena = self.arena
        return Slot(obs, arena["rewards"][index], arena["terminated"][index], arena["truncated"][index])


class Lease(Mapping):
    """A mapping of a ring, from which arrays are lent. It tracks whether the caller still refers to any.

    If some are held when the caller forks, the mapping becomes private and the lease *retired*: what it lent
    is never written again. Parent and child then each keep their own writes, as with any other array.
    """

    def __new__(cls, ring: Ring) -> Self:
        return super().__new__(cls, ring.arena.descriptor)

    def __init__(self, ring: Ring) -> None:
        self.retired = False
        self._file = ring.arena.descriptor
        self._lent: list[weakref.ref[Array]] = []
        _leases.add(weakref.ref(self, _leases.discard))

    def lender(self, ring: Ring, name: Any, slots: int | slice) -> Callable[[], Array]:
        """A function that lends arrays equal to `ring.arena[name][slots]`.

        They stand directly on the mapping. numpy points a view's `.base` at the first array that
        is not itself a view, so only such an array is kept alive by everything derived from it.
        """
        whole, lent = ring.arena[name], self._lent
        first = slots if isinstance(slots, int) else slots.indices(ring.depth)[0]
        form = whole[slots].shape, whole.dtype, self, ring.arena.offsets[name] + first * whole.strides[0]

        def lend() -> Array:
            array: Array = np.ndarray(*form)
            lent.append(weakref.ref(array))
            return array

        return lend

    def is_free(self) -> bool:
        for reference in self._lent:
            if reference() is not None:
                return False
        self._lent.clear()
        return not self.retired

    def retire_if_held(self) -> None:
        if not self.retired and any(reference() is not None for reference in self._lent):
            self.retired = True
            self.remap(self._file, private=True)


_leases: set[weakref.ref[Lease]] = set()  # A WeakSet's callback is Python code, and can drop a Ctrl-C.


def _retire_held() -> None:
    for reference in list(_leases):
        if (lease := reference()) is not None:
            lease.retire_if_held()


os.register_at_fork(before=_retire_held)
