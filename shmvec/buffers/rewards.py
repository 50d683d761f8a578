"""The rewards of envs that have a `reward_space`.

That space does not tell what `step` returns: a wrapper may reduce the vector to one number and leave the
space as it was. So the rings have room for vectors, one number goes in a row's first entry, and each env's
first reward settles which of the two it gives.
"""

from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shmvec.buffers.actions import as_array
from shmvec.buffers.arena import Arena
from shmvec.buffers.tree import Array
from shmvec.errors import MismatchError
from shmvec.ipc.descriptors import Descriptor

_UNKNOWN, _NUMBER, _VECTOR = range(3)


class _NoReward(float):
    __slots__ = ()


#: The reward of a reset or a restart. It is zero, and says nothing of the shape of the env's own.
NO_REWARD = _NoReward()


def reward_kinds(num_envs: int, descriptor: Descriptor | None = None) -> Arena:
    """Its array "kinds", uint8 [N], says what each env's rewards are. It outlives a restart."""
    return Arena({"kinds": ((num_envs,), np.uint8)}, f"the reward kinds of {num_envs} envs", descriptor)


class RewardWriter:
    """A block's side."""

    def __init__(self, shape: tuple[int, ...], kinds: Array) -> None:
        self.shape, self._kinds = shape, kinds.data

    def kind(self, row: int) -> int:
        """What is known of an env's rewards, for `learn` in the block that takes its state."""
        return self._kinds[row]

    def learn(self, row: int, kind: int) -> None:
        self._kinds[row] = self._kinds[row] or kind

    def gives_numbers(self) -> bool:
        """Whether every env of the block is known to."""
        return self._kinds.tobytes().count(_NUMBER) == len(self._kinds)

    def stacked(self, rewards: list[Any]) -> Array | None:
        """Rewards as one array [n, *shape]. None if they have to be checked one by one."""
        if self._kinds.tobytes().count(_VECTOR) < len(self._kinds):
            return None
        try:
            batch = as_array(rewards)
        except ValueError:  # It is ragged, as when some env was reset.
            return None
        return batch if batch.shape[1:] == self.shape and batch.dtype.kind in "biuf" else None

    def checked(self, row: int, reward: Any) -> Any:
        """The reward as a float, or as an array of the space's shape."""
        if type(reward) is _NoReward:
            return reward
        array = as_array(float(reward) if isinstance(reward, Real) else reward)
        if array.dtype.kind not in "biuf" or (array.shape != self.shape and array.size != 1):
            raise MismatchError(
                f"the reward must be one number, or have the shape {self.shape} of the env's reward_space, "
                f"but is {reward!r}"
            )
        kind = _NUMBER if array.size == 1 else _VECTOR
        if self._kinds[row] == _UNKNOWN:
            self._kinds[row] = kind
        elif self._kinds[row] != kind:
            raise MismatchError(
                f"the reward is {reward!r}, but the earlier ones were "
                f"{'vectors' if kind == _NUMBER else 'single numbers'}; return one shape at every step"
            )
        return array if kind == _VECTOR else float(array.item())


class RewardReader:
    """The client's side."""

    def __init__(
        self, shape: tuple[int, ...], dtype: DTypeLike, num_envs: int, expects_vectors: bool
    ) -> None:
        """Vectors are read as `dtype`. `expects_vectors` shapes the zeros that come before any reward."""
        self.shape, self._dtype, self._expects_vectors = shape, dtype, expects_vectors
        self.arena = reward_kinds(num_envs)
        self._kinds = self.arena["kinds"]

    def read(self, rows: Array) -> Array:
        """A copy of `rows` [..., *shape] of a ring, without the last axes if the envs give single numbers."""
        kinds = self._kinds.tobytes()
        if _NUMBER in kinds and _VECTOR in kinds:
            raise MismatchError(
                f"env {kinds.index(_VECTOR)} gives vector rewards, but env {kinds.index(_NUMBER)} gives "
                "single numbers; wrap all the envs alike"
            )
        if _VECTOR in kinds or (self._expects_vectors and _NUMBER not in kinds):
            return rows.astype(self._dtype)
        first: Any = ..., *[0] * len(self.shape)
        return rows[first].copy()  # type: ignore[no-any-return]
