"""One agent under one policy, across the envs of a worker: its current observations, and its steps."""

from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from shmvec.buffers.columns import blank, join, put_rows, take_rows
from shmvec.buffers.tree import Array, Tree
from shmvec.datasets.fragment import Fragment, leaf_names
from shmvec.errors import MismatchError


class AgentBuffer:
    """Steps are kept a batch at a time, and sorted out by env only once, at the end of a sample."""

    def __init__(self, agent_id: Hashable, policy_id: Hashable, obs_tree: Tree, count: int) -> None:
        self.agent_id, self.policy_id = agent_id, policy_id
        self.obs = blank(obs_tree, count)  #: [count, ...], filtered; stale where it is not alive.
        self.obs_infos: dict[int, dict[Any, Any]] = {}  #: By env: what came with `obs`, for the context.
        self.plays = np.zeros(count, bool)  #: Whether this policy is the agent's in each env's episode.
        self.alive = np.zeros(count, bool)
        self.t = np.zeros(count, np.int64)
        self.returns = np.zeros(count)  #: Of the episodes in progress, before clipping.
        self._batches: list[dict[str, Any]] = []
        self._extra_names: list[Any] = []  # Those of the first batch.
        self._infos: list[dict[Any, Any]] = []
        self._versions: list[int] = []
        self._finals: list[list[Any]] = [[] for _ in range(count)]

    def observe(self, rows: Array, obs: Any) -> None:
        """Store `obs` as what the agent acts on next in these envs."""
        self.alive[rows] = True
        put_rows(self.obs, rows, obs)

    def record(self, rows: Array, infos: list[dict[Any, Any]], version: int, **columns: Any) -> None:
        """Note a step in these envs. `columns` are fields of Fragment."""
        names, usual = leaf_names(columns["extras"]), self._extra_names
        if not self._batches:
            self._extra_names = names
        elif names != usual and set(names) != set(usual):
            raise MismatchError(
                f"policy {self.policy_id!r} returned the extras {names} after {usual}; return the same at "
                "each step"
            )
        self._batches.append(columns | {"rows": rows, "t": self.t[rows]})
        self._infos += infos
        self._versions += [version] * len(rows)
        self.t[rows] += 1
        self.alive[rows] = False

    def end(self, rows: Array, obs: Any) -> None:
        """The step just recorded was the agent's last in these envs, and led to `obs`."""
        for position, row in enumerate(rows.tolist()):
            self._finals[row].append(take_rows(obs, [position]))
        self.t[rows] = 0

    def truncate(self) -> None:
        """End each running episode at the last step that was recorded for it."""
        running = self.alive & (self.t > 0)
        for batch in reversed(self._batches):
            batch["truncated"] |= (last := running[batch["rows"]])
            self.end(rows := batch["rows"][last], take_rows(self.obs, rows))
            running[rows] = False
        self.alive[:], self.t[:], self.returns[:] = False, 0, 0

    def take_fragments(self, worker_index: int) -> Iterator[Fragment]:
        """A fragment for each env in which the agent has acted since the last call."""
        if not self._batches:
            return
        steps, infos, finals = join(self._batches), self._infos, self._finals
        steps["versions"] = np.array(self._versions)
        self._batches, self._infos, self._versions, self._finals = [], [], [], [[] for _ in finals]
        envs = steps.pop("rows")
        order = envs.argsort(kind="stable")
        for row, own in enumerate(np.split(order, np.bincount(envs).cumsum()[:-1])):
            if not len(own):
                continue
            columns = take_rows(steps, own)
            last = columns["terminated"] | columns["truncated"]
            if not last[-1]:
                last[-1] = True
                finals[row].append(take_rows(self.obs, [row]))
            yield Fragment(
                **columns,
                last_rows=last.nonzero()[0],
                last_obs=join(finals[row]),
                infos=[infos[step] for step in own.tolist()],
                policy_id=self.policy_id,
                agent_id=self.agent_id,
                worker_index=worker_index,
                vector_index=row,
            )
