"""The shared arrays of a step that are not in the ring: actions, infos and final observations.

An env has at most one step at a time, so one row for each env is enough.
"""

from typing import Any

import numpy as np

from shmvec.buffers.actions import ActionTable, action_fields
from shmvec.buffers.arena import CACHE_LINE, Arena
from shmvec.buffers.tree import Array, Tree
from shmvec.ipc.descriptors import Descriptor

TABLES = ("info", "final_info", "final_obs")


def info_capacity(num_envs: int) -> int:
    """The bytes of numbers that one env's info may hold before it needs the control channel."""
    return min(max((2 << 20) // num_envs, 256), 32 << 10)


class StepBuffers:
    def __init__(self, obs: Tree, actions: Tree, num_envs: int, descriptor: Descriptor | None = None) -> None:
        # A final observation keeps the env's own types: a scalar may take 8 bytes whatever its space says.
        obs_bytes = sum(
            max(8, leaf.dtype.itemsize * int(np.prod(leaf.shape)))
            for leaf in obs.leaves
            if leaf.dtype is not None
        )
        # The spare cache line keeps rows of a power-of-two width from sharing a cache set.
        info_bytes = info_capacity(num_envs) // CACHE_LINE * CACHE_LINE + CACHE_LINE
        fields: dict[Any, Any] = {"marks": ((num_envs,), np.int64), "reward_is_float32": ((num_envs,), bool)}
        for table, width in zip(TABLES, (info_bytes, info_bytes, obs_bytes // 8 * 8 + 8), strict=True):
            fields |= {(table, "ids"): ((num_envs,), np.int64), table: ((num_envs, width), np.uint8)}
        self.arena = Arena(
            fields | action_fields(actions, num_envs), f"the step buffers of {num_envs} envs", descriptor
        )
        self.actions = ActionTable(actions, self.arena)
        self.marks = self.arena["marks"]  #: int64 [N]: each env's ticket number, if that is for only some.
        #: bool [N]: whether each env's last reward was a float32.
        self.reward_is_float32 = self.arena["reward_is_float32"]

    def table(self, name: str, envs: slice) -> tuple[Array, Array]:
        """The schema ids [k] and the packed rows [k, width] of some envs."""
        return self.arena[name, "ids"][envs], self.arena[name][envs]
