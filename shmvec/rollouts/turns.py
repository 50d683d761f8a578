"""The turns of a rollout, worked out once for each ring so that a step has nothing left to compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmvec.buffers.ring import Slot
from shmvec.buffers.tree import Array
from shmvec.rollouts.arrays import Cell
from shmvec.stepping.selection import Selection
from shmvec.stepping.stepper import Place


class Group(NamedTuple):
    """Envs that always step together."""

    envs: slice
    env_ids: Array
    selection: Selection | None  #: None for all envs.


@dataclass(slots=True)
class Turn:
    """It receives a group's step t-1, calls the policy, and sends step t."""

    number: int  #: `t * groups + g`
    previous: int  #: The number of the turn that sent step t-1.
    t: int
    group: Group
    selection: Selection | None  #: The group's.
    cell: Cell  #: Indexes the group's rows of step t in a [T, N] array.
    place: Place  #: Where step t goes.
    obs: Any  #: A view [n, ...] of the first leaf of observation t, if that has a fixed size.
    terminated: Array  #: A view bool [n] of step t-1.
    truncated: Array  #: The same.


def plan_turns(ring_id: int, ring: Slot, groups: Sequence[Group]) -> list[Turn]:
    """For each step and group; and a last one for each group, which only receives."""
    turns: list[Turn] = []
    first = ring.obs[0] if ring.obs else None
    for t in range(len(ring.rewards)):
        for group in groups:
            number, cell = len(turns), t if group.selection is None else (t, group.envs)
            views = None if first is None else first[cell], ring.terminated[cell], ring.truncated[cell]
            turns.append(
                Turn(number, number - len(groups), t, group, group.selection, cell, (ring_id, t + 1), *views)
            )
    return turns
