"""The turns of a rollout, worked out once for each ring so that a step has nothing left to compute."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from shmvec.buffers.ring import Ring
from shmvec.buffers.tree import Array
from shmvec.stepping.selection import Selection
from shmvec.stepping.stepper import Place


class Group(NamedTuple):
    """Envs g, g + groups, ... Each worker then has a share of each group, and work while the policy runs."""

    envs: slice
    env_ids: Array
    selection: Selection | None  #: None for all envs.


@dataclass(slots=True)
class Turn:
    """It receives a group's step t-1, calls the policy, and sends step t."""

    number: int
    previous: int  #: The number of the turn that sent step t-1.
    t: int
    group: Group
    selection: Selection | None  #: The group's.
    cell: Any  #: Indexes the group's rows of step t in a [T, N] array.
    place: Place  #: Where step t goes.
    obs: Any  #: A view [n, ...] of the first leaf of observation t, if that has a fixed size.
    truncated: Array  #: A view bool [n] of step t-1.


def plan_turns(ring_id: int, ring: Ring, groups: Sequence[Group]) -> list[Turn]:
    """For each step and group; and a last one for each group, which only receives."""
    turns: list[Turn] = []
    for t in range(ring.depth):
        slot = ring.slot(t)
        first = slot.obs[0] if slot.obs else None
        for group in groups:
            number, envs = len(turns), group.envs
            cell = t if group.selection is None else (t, envs)
            views = None if first is None else first[envs], slot.truncated[envs]
            turns.append(
                Turn(number, number - len(groups), t, group, group.selection, cell, (ring_id, t + 1), *views)
            )
    return turns
