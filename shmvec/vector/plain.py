"""A vector env of flat float64 arrays, for hand-written envs and trainers with no Gymnasium in them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np
from gymnasium import spaces

from shmvec.buffers.actions import as_array
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array
from shmvec.envs.adapters import Adapter, GymEnv, Step, adapt, five_values
from shmvec.errors import MismatchError
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.pool import EnvOwner
from shmvec.stepping.results import Tables
from shmvec.vector.wrapping import wrapping_stepper
from shmvec.workers.options import PoolOptions

_NO_INFO: dict[str, Any] = {}


class PlainVecEnv(EnvOwner, StateOwner):
    """A vector env of flat float64 arrays, for hand-written envs and trainers.

    An env needs only `obs_dim`, `act_dim`, `reset() -> obs` and `step(action) -> (obs, reward, terminated,
    truncated, info)`. Envs of the other supported APIs work too: their observations are flattened by
    `gymnasium.spaces.flatten`, and their action must be a single array. Infos are dropped. Everything that it
    returns is the caller's to keep and to change.

    `obs_dim` and `act_dim` are positive integers, the same in all envs. `seed(seed)` or `reset(seed=)`, and
    `close()`, are optional. An env may reuse its observation array, and keep or change its action. Its info
    may hold anything. A Discrete observation is one-hot. A Discrete action space has `act_dim` 1, and takes
    integers [n, 1] or [n].

    Args:
        env_fns: A function for each env, which builds it in a worker.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        n: The number of envs.
        obs_dim, act_dim: How many numbers an observation and an action have.
    """

    def __init__(self, env_fns: Iterable[Callable[[], Any]], **options: Unpack[PoolOptions]) -> None:
        self._stepper = stepper = wrapping_stepper(
            env_fns,
            as_flat,
            options,
            read_infos=_truncated_final_obs,
            equal_spaces=(),
            vector_rewards=True,
            copyable=True,
        )
        self.n = stepper.num_envs
        self.obs_dim: int = stepper.obs_tree.leaves[0].shape[0]
        self._batch_shape = self.n, *stepper.action_tree.leaves[0].shape
        self.act_dim: int = math.prod(self._batch_shape[1:])
        self._flat_shapes = {(self.n, self.act_dim), (self.n * self.act_dim,)} - {self._batch_shape}

    def reset(self, seed: int | Sequence[int | None] | None = None) -> Array:
        """Reset every env, and return the observations, float64 [n, obs_dim].

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
        """
        obs: Array = self._stepper.reset(seed)[0]
        return obs

    def step(self, actions: Any) -> tuple[Array, Array, Array, Array, dict[int, Array]]:
        """Step every env, and reset those whose episodes end.

        Args:
            actions: [n, act_dim] in any dtype; or the same numbers in one flat array [n * act_dim], those of
                env 0 first; or a batch in the action space's own shape.

        Returns:
            obs: float64 [n, obs_dim]. For an env that ended, the first observation of its next episode.
            rewards: float64 [n], or [n, R] from envs with a `reward_space` that give vectors.
            terminated, truncated: bool [n]. Both may be true.
            final: By env index, the last observation, float64 [obs_dim], of each episode that was truncated
                and not terminated. An env that was restarted is truncated, with its new first observation
                here too.
        """
        if type(actions) is not np.ndarray:
            with contextlib.suppress(ValueError):  # It is ragged, which the stepper reports.
                actions = as_array(actions)
        if getattr(actions, "shape", None) in self._flat_shapes:
            actions = actions.reshape(self._batch_shape)
        return self._stepper.step(actions)


class _Flat(Adapter):
    """Observes a vector, and drops the infos, which nobody could read."""

    def __init__(self, env: Any) -> None:
        observed, acted = env.observation_space, env.action_space
        if acted.shape is None:
            raise MismatchError(
                f"PlainVecEnv needs actions that are one array, not {acted}; use ShmVectorEnv"
            )
        try:
            size = spaces.flatdim(observed)
        except (NotImplementedError, ValueError):
            raise MismatchError(f"{observed} does not flatten to a vector; use ShmVectorEnv") from None
        is_vector = isinstance(observed, spaces.Box) and len(observed.shape) == 1
        flatten = None if is_vector else functools.partial(spaces.flatten, observed)
        super().__init__(env, spaces.Box(-np.inf, np.inf, (size,), np.float64), acted, _flatten=flatten)
        # Hand-written envs take microseconds, so one closure does the work of both adapters.
        vars(self)["step"] = _flat_step((env.env if isinstance(env, GymEnv) else env).step, flatten)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        obs, _ = self.env.reset() if seed is None else self.env.reset(seed=seed)
        return self._flatten(obs) if self._flatten else obs, _NO_INFO


def as_flat(env: Any) -> _Flat:
    return _Flat(adapt(env))


def _flat_step(step: Callable[[Any], Step], flatten: Callable[[Any], Any] | None) -> Callable[[Any], Step]:
    def flat_step(action: Any) -> Step:
        result = step(action)
        try:
            obs, reward, terminated, truncated, _ = result
        except (TypeError, ValueError):
            obs, reward, terminated, truncated, _ = five_values(result)
        return flatten(obs) if flatten else obs, reward, terminated, truncated, _NO_INFO

    return flat_step


def _truncated_final_obs(tables: Tables, rows: Rows, terminated: Array, truncated: Array) -> dict[int, Array]:
    if 1 not in truncated.tobytes():
        return {}
    envs = (truncated & ~terminated).nonzero()[0]
    finals = zip(envs.tolist(), tables.final_obs.values(envs), strict=True)
    return {env: np.asarray(obs, np.float64) for env, obs in finals}
