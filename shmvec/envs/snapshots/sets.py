"""Saves a set with the layout of its hash table.

The order in which a set iterates and pops depends on all that was ever added and removed. An env that draws
from `list(free_cells)` would take another course with a set that merely has the same members.
"""

import ctypes
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_DELETED = -1  # The hash in an entry whose key was removed.


class _Set(ctypes.Structure):
    """CPython's `PySetObject`, after the header that all objects have."""

    _fields_ = [(name, ctypes.c_ssize_t) for name in ("fill", "used", "mask", "table", "hash", "finger")]

    @classmethod
    def of(cls, value: Any) -> "_Set":
        header = cls.from_address(id(value) + object.__basicsize__)
        if not header.used == len(value) <= header.fill <= header.mask or (header.mask + 1).bit_count() != 1:
            raise TypeError("this Python lays out its sets in an unknown way; use a list or a dict")
        return header

    def entries(self) -> NDArray[np.intp]:
        """The table itself: the address and the hash of each key. An unused entry is all zero."""
        words = (ctypes.c_ssize_t * (2 * (self.mask + 1))).from_address(self.table)
        return np.frombuffer(words, np.intp).reshape(-1, 2)


class Layout(NamedTuple):
    size: int
    slots: list[int]  #: That of each member, in the order of iteration.
    hashes: list[int]
    deleted: list[int]
    finger: int  #: Where `pop` looks first.


def layout_of(value: set[Any] | frozenset[Any]) -> Layout:
    header = _Set.of(value)
    keys, hashes = header.entries().T
    (slots,), (deleted,) = np.nonzero((keys != 0) & (hashes != _DELETED)), np.nonzero(hashes == _DELETED)
    return Layout(len(keys), slots.tolist(), hashes[slots].tolist(), deleted.tolist(), header.finger)


def fill(empty: set[Any], state: tuple[list[Any], Layout]) -> None:
    members, layout = state
    # Given a dict, a set makes room for all its keys at once. This leaves a table of the size wanted.
    set.update(empty, dict.fromkeys(range(layout.size // 2 - 1)))
    for _ in range(set.__len__(empty)):  # A subclass's own methods must not run.
        set.pop(empty)
    header = _Set.of(empty)
    header.entries()[:], header.fill = 0, 0
    for member in members:
        set.add(empty, member)
    _arrange(empty, members, layout)


def frozen(members: list[Any], layout: Layout) -> frozenset[Any]:
    value = frozenset(members)
    if _Set.of(value).mask + 1 != layout.size:
        value = frozenset(dict.fromkeys(members))
    if members:
        _arrange(value, members, layout)
    return value


def _arrange(value: Any, members: list[Any], layout: Layout) -> None:
    """Move the members to their old slots, unless their hashes differ, as those of addresses do."""
    header = _Set.of(value)
    fits = (header.mask + 1, header.used) == (layout.size, len(members))
    if fits and [*map(hash, members)] == layout.hashes:
        entries, dummy = header.entries(), ctypes.c_ssize_t.in_dll(ctypes.pythonapi, "_PySet_Dummy").value
        entries[:] = 0
        entries[layout.slots, 0], entries[layout.slots, 1] = [*map(id, members)], layout.hashes
        entries[layout.deleted] = dummy, _DELETED
        header.fill, header.finger = len(members) + len(layout.deleted), layout.finger
