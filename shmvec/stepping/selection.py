"""Which envs a call is for, and how they fall to the workers."""

import operator
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.errors import UsageError
from shmvec.workers.group import Call
from shmvec.workers.rebuilds import restart_seed
from shmvec.workers.session import Session

_INT64 = np.dtype(np.int64)
_KNOWN_IDS = 1 << 16  # Bounds the cache of selections to a few megabytes.


class Share(NamedTuple):
    """The envs of one order to one worker."""

    worker: int
    env_ids: Array  #: Ascending.
    positions: Array  #: Where each of them stands in the caller's order.
    whole: bool  #: Whether they are all the envs of that worker.
    bits: int  #: `bit_mask(env_ids)`.


class Selection(NamedTuple):
    env_ids: Array  #: int64, in the caller's order.
    shares: list[Share]
    bits: int  #: `bit_mask(env_ids)`.


def bit_mask(env_ids: Array) -> int:
    """An integer whose bit i is set for env i. Two sets of envs are compared fastest so."""
    if len(env_ids) < 32:
        return sum([1 << env for env in env_ids.tolist()])
    mask = np.zeros(env_ids.max() + 1, bool)
    mask[env_ids] = True
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _checked(env_ids: Any, num_envs: int) -> Array:
    ids = np.array(env_ids, ndmin=1)
    if ids.ndim != 1 or not len(ids) or ids.dtype.kind not in "iu":
        raise UsageError(
            f"env_ids must be one or more integers, not {env_ids!r}; for a mask, use np.flatnonzero"
        )
    listed = ids.tolist()
    if min(listed) < 0 or max(listed) >= num_envs:
        unknown = next(env for env in listed if not 0 <= env < num_envs)
        raise UsageError(f"there is no env {unknown}; the ids run from 0 to {num_envs - 1}")
    if len(set(listed)) < len(listed):
        values, counts = np.unique(ids, return_counts=True)
        raise UsageError(f"env {values[counts > 1][0]} is listed more than once in env_ids")
    return ids.astype(np.int64, copy=False)


def pick(column: Any, positions: Array) -> list[Any]:
    """The entries of a caller's argument that belong to a share."""
    return [column[position] for position in positions.tolist()]


def spread_options(options: Any, count: int) -> Sequence[Any]:
    if not isinstance(options, list | tuple):
        return [options] * count
    if len(options) != count:
        raise ValueError(f"options has {len(options)} entries, but {count} envs are to be reset")
    return options


class Selector:
    def __init__(self, splits: Sequence[range]) -> None:
        self._splits = splits
        self._owner = np.repeat(np.arange(len(splits)), [len(envs) for envs in splits])
        self._known: dict[tuple[bytes, int], Selection] = {}
        self.everything = self.select(np.arange(len(self._owner)))

    def select(self, env_ids: Any, pieces: int = 1) -> Selection:
        """Check ids and sort them into shares. None holds more than one in `pieces` of its worker's envs.

        The same groups of envs come round again and again, so the result is shared: change nothing in it.
        """
        plain = type(env_ids) is np.ndarray and env_ids.dtype is _INT64 and env_ids.ndim == 1
        if plain and (known := self._known.get((env_ids.tobytes(), pieces))):
            return known
        ids = _checked(env_ids, len(self._owner))
        shares = list(self._shares(ids, pieces))
        selection = Selection(ids, shares, sum([share.bits for share in shares]))
        if len(self._known) * (len(self._owner) + 64) > _KNOWN_IDS:
            self._known.clear()
        self._known[ids.tobytes(), pieces] = selection
        return selection

    def rows(self, share: Share) -> list[int]:
        """Where a share's envs stand in their worker's block."""
        return (share.env_ids - self._splits[share.worker].start).tolist()  # type: ignore[no-any-return]

    def _shares(self, env_ids: Array, pieces: int) -> Iterator[Share]:
        order = env_ids.argsort()
        ascending = env_ids[order]
        start = 0
        while start < len(ascending):
            worker = self._owner.item(ascending.item(start))
            envs = self._splits[worker]
            stop = min(int(ascending.searchsorted(envs.stop)), start + -(-len(envs) // pieces))
            own = ascending[start:stop]
            yield Share(worker, own, order[start:stop], len(own) == len(envs), bit_mask(own))
            start = stop


class Seeds:
    """Turns the caller's seeds into one for each env, and derives those of restarted envs from them."""

    def __init__(self, splits: Sequence[range]) -> None:
        self._splits = splits
        self._latest: list[int] = [secrets.randbits(64)] * splits[-1].stop

    def spread(self, seed: Any, env_ids: Array) -> list[int | None]:
        """An integer gives env i `seed + i`; a sequence has a seed or None for each of `env_ids`."""
        if seed is None:
            return [None] * len(env_ids)
        if isinstance(seed, int | np.integer):
            seed = [int(seed) + env for env in env_ids.tolist()]
        try:
            seeds = [None if each is None else operator.index(each) for each in seed]
        except TypeError:
            raise TypeError(f"seed must be None, an integer, or a list of those, not {seed!r}") from None
        if len(seeds) != len(env_ids):
            raise ValueError(f"seed has {len(seeds)} entries, but {len(env_ids)} envs are to be reset")
        if any(each is not None and each < 0 for each in seeds):
            raise ValueError(f"seeds must not be negative, but one is {min(filter(None, seeds))}")
        return seeds

    def note(self, seeds: Sequence[int | None], env_ids: Array) -> None:
        for env, seed in zip(env_ids.tolist(), seeds, strict=True):
            if seed is not None:
                self._latest[env] = seed

    def restore_call(self, worker: int, generation: int) -> Call:
        seeds = [restart_seed(self._latest[env], env, generation) for env in self._splits[worker]]
        return Session.restore, (seeds,), ()

    def renew(self, worker: int) -> list[int]:
        """Seeds for a worker's envs that no restart gets, and that are others each time."""
        envs = self._splits[worker]
        seeds = [restart_seed(self._latest[env], env, -1) for env in envs]
        self._latest[envs.start : envs.stop] = seeds
        return seeds

    def for_restarts(self, env_ids: Array, generations: Sequence[int]) -> list[int]:
        """What another pool is to `note`, so that its restarts repeat none of the `generations` so far."""
        latest = [
            restart_seed(self._latest[env], env, -2 - generation) if generation else self._latest[env]
            for envs, generation in zip(self._splits, generations, strict=True)
            for env in envs
        ]
        return pick(latest, env_ids)
