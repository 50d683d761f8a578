"""Reads finished rows out of the ring and the step buffers, as arrays that are the caller's own."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.records import ALL as ALL
from shmvec.buffers.records import RecordReader, Rows
from shmvec.buffers.rewards import RewardReader
from shmvec.buffers.ring import Lease, Ring
from shmvec.buffers.schema import Schema
from shmvec.buffers.step_buffers import TABLES, StepBuffers
from shmvec.buffers.tree import Array, Tree
from shmvec.envs.block import SAME_STEP

SCRATCH = 0  #: The slot that is never leased. What is written there is handed out by copy.

_FEW = 12  # Up to this many rows, reading each by itself beats reading columns.
_LEASED_SLOTS = 4
_LEASE_BYTES = 32 << 10  # A leaf's batch that is smaller is copied: that is as fast as a lease.

#: Observations, rewards, terminated, truncated, infos.
Result = tuple[Any, Array, Array, Array, Any]


class Batch(NamedTuple):
    """The results of n envs, with a row for each. Every array is the caller's to keep and to change.

    Attributes:
        obs: Nested as the space is. Leaves are [n, ...] in the space's dtype; those of no fixed size, such as
            texts, are tuples of n values.
        rewards: float64 [n], or [n, R] if the envs give vector rewards; zeros after a reset. Until the first
            step, those zeros are [n] unless the envs are sure to give vectors: they have a `reward_dim`, as
            those of MO-Gymnasium and `turn_based` do, and no wrapper that might reduce the reward.
        terminated, truncated: bool [n]; false after a reset.
        infos: In Gymnasium's layout: an array [n] for each key, and a bool mask under "_key". Under SameStep
            it has "final_obs" and "final_info" for the envs whose episodes ended.
        env_ids: int64 [n]: the env of each row.
    """

    obs: Any  #: Nested as the space is. Leaves are [n, ...]; those of no fixed size are n-tuples.
    rewards: Array  #: float64 [n], or [n, R]; zeros after a reset.
    terminated: Array  #: bool [n]
    truncated: Array  #: bool [n]
    infos: dict[Any, Any]  #: In Gymnasium's layout: an array [n] for each key, and a mask under "_key".
    env_ids: Array  #: int64 [n]


class Finals(NamedTuple):
    """The episodes that ended in a batch, under SameStep."""

    positions: list[int]  #: In the batch.
    obs: list[Any]  #: As each env returned it.
    infos: list[dict[Any, Any]]


class Tables:
    """The infos and final observations in the step buffers."""

    def __init__(self, buffers: StepBuffers, schemas: dict[int, Schema], autoreset_mode: str) -> None:
        self.info, self.final_info, self.final_obs = (
            RecordReader(*buffers.table(name, ALL), schemas) for name in TABLES
        )
        self.reward_is_float32 = buffers.reward_is_float32
        self.same_step = autoreset_mode == SAME_STEP
        self._env_ids = np.arange(len(buffers.marks))

    def finals(self, rows: Rows, terminated: Array, truncated: Array) -> Finals | None:
        """The episodes that ended in a batch, if any did."""
        if not (self.same_step and (1 in terminated.tobytes() or 1 in truncated.tobytes())):
            return None
        positions, envs = self._locate(rows, terminated | truncated)
        return Finals(positions.tolist(), _values(self.final_obs, envs), _values(self.final_info, envs))

    def merged_finals(self, rows: Rows, ended: Array) -> dict[str, Any]:
        """The same in Gymnasium's layout. `ended` is bool [n], and becomes one of the masks."""
        positions, envs = self._locate(rows, ended)
        values: Any = self.final_obs.arrays(envs) if len(envs) > _FEW else None
        if values is None or values.ndim == 1:  # The rows of the latter would be scalars.
            values = _values(self.final_obs, envs)
        final_obs = np.empty(len(ended), object)
        # Assigning the values themselves would make numpy look inside each observation.
        final_obs[positions] = np.fromiter(values, object, len(envs))
        return {
            "final_obs": final_obs,
            "_final_obs": ended,
            "final_info": self.final_info.scattered(envs, positions, len(ended)),
            "_final_info": ended.copy(),
        }

    def _locate(self, rows: Rows, mask: Array) -> tuple[Array, Array]:
        """The positions in a batch at which `mask` is true, and the envs that stand there."""
        positions = mask.nonzero()[0]
        return positions, positions if rows is ALL else self._env_ids[rows][positions]


def _values(table: RecordReader, envs: Array) -> list[Any]:
    return table.values(envs) if len(envs) > _FEW else table.each(envs.tolist())


#: Builds a batch's infos from the tables, given its envs and their flags.
InfoStyle = Callable[[Tables, Rows, Array, Array], Any]


def merged_infos(tables: Tables, rows: Rows, terminated: Array, truncated: Array) -> dict[Any, Any]:
    """Gymnasium's layout since its version 1.1."""
    infos = tables.info.merged(rows)
    if tables.same_step and (1 in terminated.tobytes() or 1 in truncated.tobytes()):
        infos |= tables.merged_finals(rows, terminated | truncated)
    return infos


class ResultReader:
    """The stepper's own ring, and the reading of results from it."""

    ring_id: int  #: What the workers know the ring by. The stepper sets it.

    def __init__(
        self,
        tree: Tree,
        num_envs: int,
        tables: Tables,
        read_infos: InfoStyle,
        lend: bool,
        vector_rewards: RewardReader | None,
        pickled_obs: dict[int, Array] | None = None,
    ) -> None:
        self.tables, self.vector_rewards = tables, vector_rewards
        self.reward_shape = vector_rewards.shape if vector_rewards else ()  #: What rings have room for.
        self._tree, self._read_infos = tree, read_infos
        large = [
            index
            for index, leaf in enumerate(tree.leaves)
            if leaf.dtype is not None and num_envs * leaf.dtype.itemsize * np.prod(leaf.shape) >= _LEASE_BYTES
        ]
        depth = 1 + (_LEASED_SLOTS if large and lend else 0)
        self.ring = Ring(tree, num_envs, depth, reward_shape=self.reward_shape)
        self._slots = [self.ring.slot(index) for index in range(self.ring.depth)]
        self.leases = {slot: Lease(self.ring) for slot in range(1, self.ring.depth)}
        #: The current value, for each env, of each leaf that has no fixed size.
        self.pickled_obs: dict[int, Array] = pickled_obs or {
            index: np.empty(num_envs, object) for index, leaf in enumerate(tree.leaves) if leaf.dtype is None
        }
        #: For each slot, a function that reads it whole. Any but the scratch slot is thereby leased.
        self.readers = [self._reader(slot, large) for slot in range(self.ring.depth)]

    def _reader(self, slot: int, large: list[int]) -> Callable[[], Result]:
        tree, tables, read_infos = self._tree, self.tables, self._read_infos
        makers = [self._maker(slot, index, index in large) for index in range(len(tree.leaves))]
        make_obs = makers[0] if tree.is_leaf else lambda: tree.nest([make() for make in makers])
        copy_rewards: Callable[[], Array]
        copy_rewards, copy_terminated, copy_truncated = (array.copy for array in self._slots[slot][1:])
        if self.vector_rewards:
            copy_rewards = functools.partial(self.vector_rewards.read, self._slots[slot].rewards)

        def read() -> Result:
            terminated, truncated = copy_terminated(), copy_truncated()
            infos = read_infos(tables, ALL, terminated, truncated)
            return make_obs(), copy_rewards(), terminated, truncated, infos

        return read

    def _maker(self, slot: int, index: int, large: bool) -> Callable[[], Any]:
        """What makes the array that the caller gets for a leaf."""
        if index in self.pickled_obs:
            return functools.partial(tuple, self.pickled_obs[index])
        if slot == SCRATCH or not large:
            return self._slots[slot].obs[index].copy  # type: ignore[no-any-return]
        return self.leases[slot].lender(self.ring, index, slot)

    def free_slot(self) -> int | None:
        """The first slot that the caller cannot reach. Being first, it is the likeliest to be in cache.

        None if there is none because forks have retired some: it is then time for `renewed`.
        """
        for slot, lease in self.leases.items():
            if lease.is_free():
                return slot
        return None if any(lease.retired for lease in self.leases.values()) else SCRATCH

    def renewed(self) -> "ResultReader":
        """One like this, with a new ring."""
        num_envs = len(self._slots[SCRATCH].rewards)
        return ResultReader(
            self._tree, num_envs, self.tables, self._read_infos, True, self.vector_rewards, self.pickled_obs
        )

    def absorb(self, first_env: int, mail: list[dict[int, Any]]) -> None:
        """Take in the pickled values of an order, whose worker's envs begin at `first_env`."""
        *records, observations = mail
        tables = self.tables
        for table, values in zip((tables.info, tables.final_info, tables.final_obs), records, strict=True):
            table.pickled.update({first_env + row: leaves for row, leaves in values.items()})
        for index, values in observations.items():
            for row, value in values.items():
                self.pickled_obs[index][first_env + row] = value

    def read(self, slot: int, rows: Rows) -> Result:
        """The results of these envs."""
        if rows is ALL:
            return self.readers[slot]()
        leaves, rewards, terminated, truncated = self._slots[slot]
        pickled = self.pickled_obs
        # For rows of more than one number, `take` is several times as fast as indexing.
        if self._tree.is_leaf and not pickled:
            obs = leaves[0].take(rows, 0)
        else:
            obs = self._tree.nest(
                [
                    tuple(pickled[i][rows]) if i in pickled else leaf.take(rows, 0)
                    for i, leaf in enumerate(leaves)
                ]
            )
        rewards, terminated, truncated = rewards[rows], terminated[rows], truncated[rows]
        if self.vector_rewards is not None:
            rewards = self.vector_rewards.read(rewards)
        return obs, rewards, terminated, truncated, self._read_infos(self.tables, rows, terminated, truncated)
