"""The Stable-Baselines3 VecEnv with one row for each agent."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.envs.block import SAME_STEP
from shmvec.errors import UsageError
from shmvec.vector.agent_rows import AgentRows
from shmvec.vector.games import Games
from shmvec.vector.sb3_base import TIME_LIMIT, Indices, StepperVecEnv, as_batch


class AgentVecEnv(StepperVecEnv):
    """A Stable-Baselines3 `VecEnv` with a row for each agent of each env. Get one from
    `MultiAgentVecEnv.as_sb3`.

    With N envs of A possible agents, agent `possible_agents[a]` of env i is row `i * A + a`. All rows of an
    env are flagged together, when its episode ends. Until then an agent that has left gives zeros, and at the
    end it counts as terminated. Results are the caller's to keep and to change.

    `indices` are rows. A call for several rows of one env runs once in that env, and the rows share its
    result.
    """

    def __init__(self, games: Games) -> None:
        if games.stepper.autoreset_mode != SAME_STEP:
            raise UsageError('a VecEnv resets in the same step, so as_sb3 needs autoreset_mode="SameStep"')
        self._games, self._stepper = games, games.stepper
        self._rows = rows = AgentRows(games)
        self._per_env = len(games.agents)
        super().__init__(rows.count, rows.observation_space, rows.action_space)

    @property
    def alive(self) -> Array:
        """A new bool [N * A]: the rows whose actions count in the next step."""
        return self._games.alive.flatten()

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        """Store seeds for the next reset, and return the seed of each row's env.

        Args:
            seed: Env i gets `seed + i`. None draws one.
        """
        seeds = super().seed(seed)
        self._seeds = [seeds[row // self._per_env] for row in range(self.num_envs)]
        return self._seeds

    def reset(self) -> Any:
        """Reset all envs, each with the seed and options of its first row. A pending step is dropped.

        Returns:
            Observations [N * A, ...]. The infos go to `reset_infos`.
        """
        seeds, options = (each[:: self._per_env] for each in self._start_over())
        result = self._games.reset(seeds, [each or None for each in options])
        self.reset_infos = [result.infos.get(row, {}) for row in range(self.num_envs)]
        self._reset_seeds()
        self._reset_options()
        return self._rows.join(result)[0]

    def step_async(self, actions: Any) -> None:
        """Start a step, whose result comes from `step_wait`. A step that is still pending loses its result.

        Args:
            actions: One for each row, [N * A, ...]. Those of rows that are not `alive` are ignored.
        """
        self._require_open()
        self._ticket = None
        self._ticket = self._games.start_step(self._rows.split(as_batch(self._rows.action_tree, actions)))

    def step_wait(self) -> tuple[Any, Array, Array, Any]:
        """Wait for `step_async`. With no step pending this is a `UsageError`.

        Returns:
            Observations [N * A, ...], rewards float64 [N * A], dones bool [N * A] and a list with an info for
                each row. A row that is done has been reset, and its info has "terminal_observation".
        """
        result = self._games.finish(self._take_flight())
        obs, rewards, terminated, truncated = self._rows.join(result)
        infos = [result.infos.get(row, {}) for row in range(self.num_envs)]
        if result.endings:
            self.reset_infos = list(self.reset_infos)
            for row, (last_obs, last_info, _) in result.endings.items():
                self.reset_infos[row], infos[row] = infos[row], last_info | {"terminal_observation": last_obs}
        for info, cut in zip(infos, (truncated > terminated).tolist(), strict=True):
            info[TIME_LIMIT] = cut
        return obs, rewards, terminated | truncated, infos

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """For each row, a copy of its env's attribute.

        Args:
            attr_name: The attribute's name. A method is not called.
            indices: A row or several; None for all.
        """
        if attr_name == "render_mode":  # SB3 needs it, and a ParallelEnv need not have it.
            return [self._stepper.specs[row // self._per_env].render_mode for row in self._checked(indices)]
        return super().get_attr(attr_name, indices)

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute in the envs of some rows, on the wrapper or env that has it.

        Args:
            attr_name: The attribute's name.
            value: Each env gets its own copy, and gets it again after a restart.
            indices: A row or several; None for all.
        """
        self._apply(access.set_on_owner, (attr_name, value), indices, key=attr_name)

    def get_images(self) -> Sequence[Array | None]:
        """An image for each env, not for each row. They are None unless the render mode is "rgb_array"."""
        return super().get_images()[:: self._per_env]

    def close(self) -> None:
        """Close the envs, for the `MultiAgentVecEnv` and all its views. Results stay valid."""
        super().close()
        self._games.close()

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | self._games.own_state()

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        super()._load_with(lambda: self._games.load_with(load_envs, own), own)

    def _apply_to_rows(
        self, function: Callable[..., Any], args: Sequence[Any], rows: list[int], key: Hashable
    ) -> list[Any]:
        envs = sorted({row // self._per_env for row in rows})
        results = dict(zip(envs, self._games.apply(function, args, envs, key), strict=True))
        return [results[row // self._per_env] for row in rows]
