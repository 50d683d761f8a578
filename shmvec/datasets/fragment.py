"""A stretch of experience."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from shmvec.buffers.columns import join, map_leaves, take_rows
from shmvec.buffers.tree import Array

_COLUMNS = "obs", "actions", "rewards", "terminated", "truncated", "extras", "episode_ids", "t", "versions"
_MIXED = {"policy_id": None, "agent_id": None, "worker_index": -1, "vector_index": -1}


@dataclasses.dataclass(frozen=True, eq=False)
class Fragment:
    """T steps of one agent, from one or more episodes. The arrays are the caller's to keep and to change.

    `len(fragment)` is T, and `fragment[a:b]` copies one or more consecutive rows. `obs` and `actions` are
    nested as their spaces are. A leaf of no fixed size is an object array.

    Attributes:
        obs: [T, ...]: what the policy saw.
        actions: [T, ...]: what it returned, before any rescaling or clipping.
        rewards: float64 [T].
        terminated, truncated: bool [T].
        last_rows: int64 [K], ascending: the rows that end an episode or a joined fragment, and always T - 1.
        last_obs: [K, ...]: the observations that those rows led to, for bootstrapping.
        extras: By name, [T, ...]: what else the policy returned, in any nesting of dicts and tuples.
        infos: A list with the info of each step.
        episode_ids: int64 [T].
        t: int64 [T]: how many steps the agent had taken in its episode.
        versions: int64 [T]: the version of the weights that acted; -1 if that is not known.
        policy_id: The policy that acted.
        agent_id: The agent; None for a single-agent env.
        worker_index, vector_index: The worker, and the env among that worker's; -1 if not known.
    """

    obs: Any
    actions: Any
    rewards: Array
    terminated: Array
    truncated: Array
    last_rows: Array
    last_obs: Any
    extras: dict[str, Any]
    infos: list[dict[Any, Any]]
    episode_ids: Array
    t: Array
    versions: Array
    policy_id: Hashable = "default"
    agent_id: Hashable = None
    worker_index: int = -1
    vector_index: int = -1

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def weights_version(self) -> int:
        """The oldest of `versions`.

        A worker's fragment has one version, unless you sync between an interrupted local sample and the call
        that completes it. The local worker acts with its weights as they are, under the last sync's number.
        """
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
        """Yield a copy of each run of consecutive steps, in order. Each lies within one episode."""
        stops = (self.last_rows + 1).tolist()
        return (self[start:stop] for start, stop in zip([0, *stops], stops, strict=False))

    @staticmethod
    def concat(fragments: Iterable["Fragment"]) -> "Fragment":
        """A new fragment with the rows of several, in order.

        If they differ in `policy_id` or `agent_id` that becomes None, and an index in which they differ -1.

        Args:
            fragments: At least one, all with the same extras. Anything else is a `ValueError`.
        """
        parts = list(fragments)
        if not parts:
            raise ValueError("there are no fragments to concatenate")
        first, usual = parts[0], leaf_names(parts[0].extras)
        for part in parts:
            if set(names := leaf_names(part.extras)) != set(usual):
                raise ValueError(f"the fragments' extras differ: {usual} and {names}")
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


def leaf_names(extras: dict[Any, Any]) -> list[Any]:
    """A name for each array in nested extras, such as "value" and "state[0]"."""
    names = []
    for name, value in extras.items():
        if isinstance(value, dict | tuple):
            parts = value.items() if isinstance(value, dict) else enumerate(value)
            names += leaf_names({f"{name}[{key!r}]": part for key, part in parts})
        else:
            names.append(name)
    return names
