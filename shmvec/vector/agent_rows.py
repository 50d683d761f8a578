"""Multi-agent envs with one row for each agent, and the Gymnasium VectorEnv of such rows."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space

from shmvec.buffers.infos import mask_of, object_column
from shmvec.buffers.tree import Array, Tree, shape_of
from shmvec.envs import access
from shmvec.envs.spaces import same_space
from shmvec.errors import UsageError
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.results import Result
from shmvec.vector.games import Games, Info, Round, vector_infos
from shmvec.vector.versions import LEGACY, AutoresetMode


class AgentRows:
    """Converts between `{agent: [N, ...]}` and `[N * A, ...]`."""

    def __init__(self, games: Games) -> None:
        self._agents = games.agents
        self.count = games.num_envs * len(games.agents)
        self.observation_space = _common_space(games.observation_spaces, "observation")
        self.action_space = _common_space(games.action_spaces, "action")
        self.action_tree = Tree(shape_of(self.action_space), "action")
        self._obs_tree = Tree(shape_of(self.observation_space), "observation")

    def split(self, actions: Any) -> dict[Any, Any]:
        tree, step = self.action_tree, len(self._agents)
        columns = [leaf.pick(actions) for leaf in tree.leaves]
        for leaf, column in zip(tree.leaves, columns, strict=True):
            if (given := len(column)) != self.count:
                raise ValueError(
                    f"{leaf.name} has {given} entries, but there are {self.count} rows; "
                    f"pass one for each of the {step} agents of each env"
                )
        return {agent: tree.nest([x[at::step] for x in columns]) for at, agent in enumerate(self._agents)}

    def join(self, result: Round) -> tuple[Any, Array, Array, Array]:
        """Observations, rewards, terminated and truncated.

        A vector env's row starts again as soon as it is flagged, so flags wait for the end of the env's
        episode. An agent that is gone by then counts as terminated: nothing may bootstrap from its zeros.
        """
        leaves: list[Any] = []
        for leaf in self._obs_tree.leaves:
            columns = [leaf.pick(result.obs[agent]) for agent in self._agents]
            if leaf.dtype is None:
                leaves.append(tuple(itertools.chain.from_iterable(zip(*columns, strict=True))))
            else:
                leaves.append(np.stack(columns, axis=1).reshape(self.count, *leaf.shape))
        over = result.over[:, None]
        terminated, truncated = over & (result.terminated | ~result.truncated), over & result.truncated
        return self._obs_tree.nest(leaves), result.rewards.ravel(), terminated.ravel(), truncated.ravel()


class AgentVectorEnv(StateOwner, VectorEnv):
    """A Gymnasium `VectorEnv` with a row for each agent of each env. Get one from
    `MultiAgentVecEnv.as_vector_env`.

    With N envs of A possible agents, agent `possible_agents[a]` of env i is row `i * A + a`. All rows of an
    env are flagged together, when its episode ends. Until then an agent that has left gives zeros, and at the
    end it counts as terminated. Results are the caller's to keep and to change.
    """

    def __init__(self, games: Games) -> None:
        self._games, self._stepper = games, games.stepper
        self._rows = rows = AgentRows(games)
        self.num_envs = rows.count
        self.single_observation_space, self.single_action_space = rows.observation_space, rows.action_space
        self.observation_space = batch_space(rows.observation_space, rows.count)
        self.action_space = batch_space(rows.action_space, rows.count)
        _, _, metadata, self.render_mode = games.stepper.specs[0]
        self.metadata = metadata | {"autoreset_mode": AutoresetMode(games.stepper.autoreset_mode)}
        self.is_vector_env, self.closed, self.viewer = True, False, None  # Gymnasium 0.29 reads these.

    @property
    def alive(self) -> Array:
        """A new bool [N * A]: the rows whose actions count in the next step."""
        return self._games.alive.flatten()

    def reset(self, *, seed: Any = None, options: Info | None = None) -> tuple[Any, Info]:
        """Reset all envs, and return observations [N * A, ...] and infos in Gymnasium's layout.

        Args:
            seed: An integer gives env i `seed + i`. A list has an entry for each env, not for each row.
            options: One dict for all envs. "reset_mask" is a `ValueError`.
        """
        if options is not None and "reset_mask" in options:
            raise ValueError('options["reset_mask"] cannot be used: the agents of an env are reset together')
        result = self._games.reset(seed, options)
        return self._rows.join(result)[0], self._infos(result)

    def step(self, actions: Any) -> Result:
        """Step all envs.

        Args:
            actions: [N * A, ...], nested as the space is. Those of rows that are not `alive` are ignored.

        Returns:
            Observations [N * A, ...], rewards float64 [N * A], terminated and truncated bool [N * A], and
                infos in Gymnasium's layout.
        """
        result = self._games.step(self._rows.split(actions))
        return *self._rows.join(result), self._infos(result)

    def render(self) -> tuple[Any, ...]:
        """A tuple with what each env renders: N entries, not one for each row."""
        return tuple(self._games.apply(access.call, ("render", (), {})))

    def close(self, **kwargs: Any) -> None:
        """Close the envs, for the `MultiAgentVecEnv` and all its views. Results stay valid.

        Args:
            **kwargs: Ignored.
        """
        self._games.close()
        self.closed = True

    def __del__(self) -> None:
        """Older base classes would close the envs here, though other views may still use them."""

    def _own_state(self) -> dict[str, Any]:
        return self._games.own_state()

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._games.load_with(load_envs, own)

    def _infos(self, result: Round) -> Info:
        count, endings = self.num_envs, result.endings
        if not (LEGACY and endings):
            return vector_infos(result.infos, endings, count)
        infos = vector_infos(result.infos, {}, count)
        for part, key in enumerate(("final_observation", "final_info")):
            infos[key] = object_column({row: ending[part] for row, ending in endings.items()}, count)
            infos[f"_{key}"] = mask_of(endings, count)
        return infos


def _common_space(spaces: Mapping[Any, Space[Any]], name: str) -> Space[Any]:
    (first_agent, first), *others = spaces.items()
    for agent, space in others:
        if not same_space(first, space):
            raise UsageError(
                f"a row for each agent needs equal {name} spaces, but {first_agent!r} has {first} and "
                f"{agent!r} has {space}; pad them in a wrapper, or use the MultiAgentVecEnv itself"
            )
    return first
