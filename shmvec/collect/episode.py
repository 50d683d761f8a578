"""One whole episode."""

from dataclasses import dataclass
from typing import Any

from shmvec.buffers.tree import Array


@dataclass(frozen=True, eq=False)
class Episode:
    """An episode of T steps; `len(episode)` is T. The arrays belong to the caller.

    `obs` and `actions` are nested as their spaces are, with an array for each leaf. A leaf of no fixed
    size, such as a text, is a tuple instead.
    """

    obs: Any  #: [T + 1, ...]: the reset's observation, then that of each step.
    actions: Any  #: [T, ...]: what the env was given. `actions[t]` answers `obs[t]`.
    rewards: Array  #: float64 [T]
    terminated: bool  #: Whether the last step reached a terminal state.
    truncated: bool  #: Whether the episode was cut short, by the env or by a step cap.
    epsilon: float = 0.0  #: The rate of random actions that this episode drew.
    seed: int | None = None  #: What the env was reset with, if that is known.

    def __len__(self) -> int:
        return len(self.rewards)
