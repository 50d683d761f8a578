"""A stretch of experience."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.collect.columns import join, map_leaves, take_rows

_COLUMNS = "obs", "actions", "rewards", "terminated", "truncated", "extras", "episode_ids", "t", "versions"
_MIXED = {"policy_id": None, "agent_id": None, "worker_index": -1, "vector_index": -1}


@dataclasses.dataclass(frozen=True, eq=False)
class Fragment:
    """T steps of one agent, from one or more episodes; `len(fragment)` is T. The arrays are the caller's.

    `obs` and `actions` are nested as their spaces are. A leaf of no fixed size is an object array.
    """

    obs: Any  #: [T, ...]: what the policy saw.
    actions: Any  #: [T, ...]: what it answered, before any rescaling or clipping.
    rewards: Array  #: float64 [T]
    terminated: Array  #: bool [T]
    truncated: Array  #: bool [T]
    last_rows: Array  #: int64 [K], ascending: the rows that the next row does not follow from, and T-1.
    last_obs: Any  #: [K, ...]: the observations that those rows led to.
    extras: dict[str, Array]  #: [T, ...] each: what else the policy returned.
    infos: list[dict[Any, Any]]  #: That of each step.
    episode_ids: Array  #: int64 [T]
    t: Array  #: int64 [T]: how many steps the agent had taken in its episode.
    versions: Array  #: int64 [T]: the version of the weights that acted; -1 if that is not known.
    policy_id: Hashable = "default"
    agent_id: Hashable = None  #: None for a single-agent env.
    worker_index: int = -1
    vector_index: int = -1

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def weights_version(self) -> int:
        """The oldest of `versions`. They are all the same in a fragment that comes from a worker."""
        return int(self.versions.min())

    @property
    def next_obs(self) -> Any:
        """[T, ...], newly built: the observation that each step led to, never that of a reset."""

        def shift(obs: Array, last: Array) -> Array:
            following = np.roll(obs, -1, axis=0)
            following[self.last_rows] = last
            return following

        return map_leaves(shift, self.obs, self.last_obs)

    def __getitem__(self, rows: slice) -> "Fragment":
        """A copy of some consecutive rows."""
        start, stop, step = rows.indices(len(self)) if isinstance(rows, slice) else (0, 0, 0)
        if step != 1 or start >= stop:
            raise IndexError(f"a fragment takes a slice of one or more consecutive rows, not {rows!r}")
        kept = (start <= self.last_rows) & (self.last_rows < stop)
        last_rows, last_obs = self.last_rows[kept], take_rows(self.last_obs, kept)
        if stop - 1 not in last_rows:
            last_rows = np.append(last_rows, stop - 1)
            last_obs = join([last_obs, take_rows(self.obs, [stop])])
        columns = {name: map_leaves(lambda x: x[rows].copy(), getattr(self, name)) for name in _COLUMNS}
        return dataclasses.replace(
            self, **columns, infos=self.infos[rows], last_rows=last_rows - start, last_obs=last_obs
        )

    def split(self) -> Iterator["Fragment"]:
        """Its unbroken runs of steps, in order. Each lies within one episode."""
        stops = (self.last_rows + 1).tolist()
        return (self[start:stop] for start, stop in zip([0, *stops], stops, strict=False))

    @staticmethod
    def concat(fragments: Iterable["Fragment"]) -> "Fragment":
        """The rows of all, in order. An id in which they differ becomes None, and such an index -1."""
        parts = list(fragments)
        if not parts:
            raise ValueError("there are no fragments to concatenate")
        first = parts[0]
        for part in parts:
            if part.extras.keys() != first.extras.keys():
                raise ValueError(
                    f"the fragments' extras differ: {list(first.extras)} and {list(part.extras)}"
                )
        starts = np.cumsum([0, *map(len, parts)])
        fields = {name: join([getattr(part, name) for part in parts]) for name in (*_COLUMNS, "last_obs")}
        for name, mixed in _MIXED.items():
            fields[name] = (
                getattr(first, name) if len({getattr(part, name) for part in parts}) == 1 else mixed
            )
        return Fragment(
            **fields,
            infos=[info for part in parts for info in part.infos],
            last_rows=join([part.last_rows + start for part, start in zip(parts, starts, strict=False)]),
        )
