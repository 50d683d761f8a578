"""A native vector env of one env as a `gymnasium.Env`, for whatever needs single envs."""

import copy
from typing import Any

import gymnasium
import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.buffers.tree import Tree, shape_of
from shmvec.envs.batched.infos import info_of, split_finals
from shmvec.envs.batched.shards import Output, Shard, Step
from shmvec.envs.block import SAME_STEP
from shmvec.errors import ShmvecError

_ROWS = range(1)


class SingleEnv(gymnasium.Env[Any, Any]):
    """A plain `reset` after the end of an episode is the native env's automatic one."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.env = shard.env  #: Under this name, `get_attr`, `set_attr` and `call` reach it.
        self.observation_space, self.action_space, self.metadata, self.render_mode = shard.spec
        self._obs_tree = Tree(shape_of(self.observation_space), "observation")
        self._action_tree = Tree(shape_of(self.action_space), "action")
        self._ending: tuple[Any, Step] | None = None  # The last actions and step of an episode.

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        shard, ending, self._ending = self._shard, self._ending, None
        if ending is None or seed is not None or options:
            return self._first_row(shard.reset(_ROWS, [seed], options))
        actions, last = ending
        if shard.mode == SAME_STEP:
            return self._first_row(last[0])
        if shard.can_autoreset:
            return self._first_row(shard.autoreset(np.array(_ROWS), actions, last))
        return self._first_row(shard.step(_ROWS, actions)[0])

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        if self._ending is not None:
            raise ShmvecError("the episode has ended; reset the env before its next step")
        tree = self._action_tree
        actions = tree.nest(
            [
                (leaf.pick(action),) if leaf.dtype is None else np.array([leaf.pick(action)])
                for leaf in tree.leaves
            ]
        )
        output, *outcome = self._shard.step(_ROWS, actions)
        rewards, terminations, truncations = map(as_array, outcome)
        terminated, truncated = bool(terminations[0]), bool(truncations[0])
        if (terminated or truncated) and self._shard.mode == SAME_STEP:
            infos, ((obs, info),) = split_finals(output.infos, 1, _ROWS)
            output = output._replace(infos=infos)
        else:
            obs, info = self._first_row(output)
        if terminated or truncated:
            self._ending = actions, (output, rewards, terminations, truncations)
        return obs, rewards[0], terminated, truncated, info

    def render(self) -> Any:
        return self._shard.render(0)

    def close(self) -> None:
        self._shard.env.close()

    def _first_row(self, output: Output) -> tuple[Any, dict[str, Any]]:
        """A copy, since the native env may use its arrays again."""
        tree = self._obs_tree
        obs = tree.nest([leaf.pick(output.obs)[0] for leaf in tree.leaves])
        return copy.deepcopy((obs, info_of(output.infos, 1, 0)))
