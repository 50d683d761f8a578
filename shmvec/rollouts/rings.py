"""The rings that rollouts are written into: one for each rollout that the caller still holds."""

from typing import NamedTuple

from shmvec.buffers.records import ALL
from shmvec.buffers.ring import Lease, Ring, Slot
from shmvec.buffers.tree import Array
from shmvec.ipc.descriptors import explain_shortage
from shmvec.rollouts.turns import Group, Turn, plan_turns
from shmvec.stepping.stepper import Stepper

# A ring costs every process descriptors. So that a caller can keep any number of rollouts, those
# beyond this many are copied out of one more ring, which is never lent.
MOST_LENT = 16
# Making a ring takes as long as a rollout of cheap envs, so a spare one up to this size is kept.
_SPARE_BYTES = 16 << 20


class RolloutRing(NamedTuple):
    """Slot t holds observation t, and the reward and flags of the step that led to it."""

    id: int
    ring: Ring
    lease: Lease | None
    views: Slot  #: [T + 1, N, ...]
    turns: list[Turn]

    def hand_out(self, leaf: int) -> Array:
        """A leaf's observations [T, N, ...], as the caller's own. The last slot is not among them."""
        if self.lease is None:
            return self.ring.arena[leaf][:-1].copy()
        return self.lease.lender(self.ring, leaf, slice(0, -1))()


class RingCache:
    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._depth = stepper, 0
        self.groups: list[Group] = []
        self._rings: list[RolloutRing] = []

    def lay_out(self, horizon: int, groups: list[Group]) -> None:
        """Release all rings, and make the next ones for these. Rollouts that the caller holds stay valid."""
        while self._rings:
            self._stepper.drop_ring(self._rings.pop().id)
        self._depth, self.groups = horizon + 1, groups

    def take(self) -> RolloutRing:
        """A ring that the caller holds no array of. The other free rings are released, but a small spare."""
        free = [each for each in self._rings if each.lease is None or each.lease.is_free()]
        free.sort(key=lambda each: each.lease is None)
        retired = [each for each in self._rings if each.lease is not None and each.lease.retired]
        kept = 2 if free and len(free[0].ring.arena.memory) <= _SPARE_BYTES else 1
        for each in free[kept:] + retired:
            self._rings.remove(each)
            self._stepper.drop_ring(each.id)
        if free:
            return free[0]
        stepper = self._stepper
        with explain_shortage():
            ring = Ring(
                stepper.obs_tree, stepper.num_envs, self._depth, reward_shape=stepper.reader.reward_shape
            )
        lease = Lease(ring) if len(self._rings) < MOST_LENT else None
        ring_id, views = stepper.add_ring(ring), ring.slot((ALL, ALL))
        self._rings.append(RolloutRing(ring_id, ring, lease, views, plan_turns(ring_id, views, self.groups)))
        return self._rings[-1]

    def clear(self) -> None:
        self._rings.clear()
