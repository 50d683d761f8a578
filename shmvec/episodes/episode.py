"""One whole episode."""

from dataclasses import dataclass, field
from typing import Any

from shmvec.buffers.tree import Array


@dataclass(frozen=True, eq=False)
class Episode:
    """An episode of T steps; `len(episode)` is T. The arrays are the caller's to keep and to change.

    `obs` and `actions` are nested as their spaces are, with an array for each leaf. A leaf of no fixed size,
    such as a text, is a tuple instead.

    Attributes:
        obs: [T + 1, ...] in the space's dtype: the reset's observation, then that of each step.
        actions: [T, ...]: what the env got, exploration included. `actions[t]` was chosen for `obs[t]`.
            Floats keep the policy's precision.
        rewards: float64 [T].
        terminated: Whether the last step reached a terminal state.
        truncated: Whether the episode was cut short, by the env or by `max_steps`.
        epsilon: The rate of random actions that this episode drew.
        seed: What the env was reset with, to replay the episode; None if that is not known.
        info: A copy of the last step's info. A value that cannot be pickled is left out, with a warning.
    """

    obs: Any
    actions: Any
    rewards: Array
    terminated: bool
    truncated: bool
    epsilon: float = 0.0
    seed: int | None = None
    info: dict[Any, Any] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"info": {}} | state)  # Release 0.1.0 pickled none.

    def __len__(self) -> int:
        return len(self.rewards)
