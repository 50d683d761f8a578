"""Rollouts of multi-agent envs, which the workers step as `RolloutGame`s."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array, Tree
from shmvec.envs.block import BlockFactory, EnvSpec
from shmvec.envs.multi_agent import AGENTS, OUTCOME, build_for_rollouts
from shmvec.errors import ShmvecError
from shmvec.workers.factories import check_factories
from shmvec.workers.supervisor import Supervision


def accepting_games(env_fns: Any) -> Any:
    """The same factories, but any that builds a PettingZoo env now gives a `RolloutGame`."""
    if isinstance(env_fns, Supervision):
        return env_fns
    factories = check_factories(env_fns)
    distinct = {id(factory): factory for factory in factories}
    adapted = {
        key: factory if isinstance(factory, BlockFactory) else functools.partial(build_for_rollouts, factory)
        for key, factory in distinct.items()
    }
    return [adapted[id(factory)] for factory in factories]


class Agents:
    """The A possible agents of the envs. A *table* has an entry for each of them on its last axis."""

    def __init__(self, specs: Sequence[EnvSpec], tree: Tree) -> None:
        self.names: list[Any] = specs[0].metadata[AGENTS]
        for env, spec in enumerate(specs):
            if spec.metadata.get(AGENTS) != self.names:
                raise ShmvecError(
                    f"env {env} has the possible_agents {spec.metadata.get(AGENTS)}, but env 0 has "
                    f"{self.names}; they must be equal, and in the same order"
                )
        paths = [leaf.path for leaf in tree.leaves]
        self._alive = [paths.index(("alive", agent)) for agent in self.names]
        #: For each leaf of an agent's observation, the leaf that tells whether the agent is alive.
        self.alive_leaves = {
            index: paths.index(("alive", path[1])) for index, path in enumerate(paths) if path[0] == "agents"
        }

    def alive(self, obs: Sequence[Array]) -> Array:
        """The table bool [T, N, A], given [T + 1, N, ...] for each leaf of the observations."""
        return np.stack([obs[index][:-1] for index in self._alive], axis=-1)

    def outcomes(self, infos: dict[Any, Any], lost: Array) -> tuple[Array, Array, Array]:
        """Tables [T, N, A] of rewards, terminated and truncated. Agents `lost` in a restart are truncated."""
        rewards, terminated, truncated = np.moveaxis(infos[OUTCOME], 2, 0)
        return rewards.copy(), terminated != 0, (truncated != 0) | lost

    def split(self, table: Array) -> dict[Any, Array]:
        return {agent: table[..., index].copy() for index, agent in enumerate(self.names)}


def without_outcome(infos: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in infos.items() if key not in (OUTCOME, f"_{OUTCOME}")}
