"""CompiledEnv: an env written as a few numba functions, and stepped thousands at a time."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from gymnasium import spaces

from shmvec.compiled import fields
from shmvec.compiled.block import CompiledBlock
from shmvec.compiled.definition import Loops
from shmvec.compiled.episodes import DUE, MOST_STEPS
from shmvec.compiled.kernels import compile_loop, plain_function
from shmvec.compiled.rows import EnvRows
from shmvec.compiled.single import SingleEnv
from shmvec.compiled.streams import STREAM
from shmvec.envs.block import Block, EnvsFailed
from shmvec.workers.options import check_integer

_ARRAY_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
#: A worker helps once its share of a step takes this long. Below that, moving the rows from one
#: core's cache to another's costs what the second core saves.
_WORKER_SECONDS = 75e-6
_PROBE_ENVS, _PROBE_STEPS = 1024, 6


class CompiledEnv:
    """An env factory made of numba functions. Given `[env] * n`, a pool steps all n in compiled loops.

    Each env has its own record of `state` and of `params`, whose fields are attributes. A pool's `get_attr`
    and `set_attr` reach those fields, and an unknown name is an error.

    Each env also has its own `rng`, a SplitMix64 stream that its seed sets; `np_random` plays no part:

    - `rng.random()` is a float in [0, 1).
    - `rng.uniform(low=0.0, high=1.0)` is a float between the two.
    - `rng.integers(low, high)` is an int from `low` to `high - 1`, in a range of at most `2**32` values.
    - `rng.normal(loc=0.0, scale=1.0)` is a Gaussian float.

    Helpers need `@numba.njit`. The functions are compiled on first use and cached on disk; one that does not
    compile is a `ShmvecError` with the cause and the line. An index out of bounds, or an exception that a
    function raises, is an error that names the env. Division by zero gives what it gives in numpy.

    Args:
        reset: `reset(state, params, rng)` sets `state` for a new episode. Fields that it leaves keep their
            values.
        step: `step(state, params, action, rng)` changes `state`, and returns `(reward, terminated)`. The
            action is a number for a Discrete space, else an int64 or float64 array of the space's shape. A
            Box action is not clipped. A discrete one outside its space is an error that names the env.
        observe: `observe(state, params, obs)` writes every element of `obs`, and changes nothing else. It may
            be called more than once for a step. `obs` has the space's shape and dtype, to which values are
            cast unchecked; for a Discrete space, write `obs[0]`. Without this function, the observation is
            the state's fields in order, which must share a dtype.
        observation_space, action_space: Of one env: a Box, Discrete, MultiDiscrete or MultiBinary.
        state: Field names and first values: bools, ints, floats or arrays. The value fixes the dtype and
            shape, so write 0.0 for a float.
        params: The same, for what `configured`, `set_attr` and reset options may change.
        reset_options: The names of the params that a reset's options may override, for that reset only. Any
            other key is an error.
        max_episode_steps: Truncates an episode after this many steps, at most `2**31 - 2`; None for no limit.
    """

    def __init__(
        self,
        reset: Callable[..., None],
        step: Callable[..., tuple[Any, Any]],
        observe: Callable[..., None] | None = None,
        *,
        observation_space: gymnasium.Space[Any],
        action_space: gymnasium.Space[Any],
        state: Mapping[str, Any],
        params: Mapping[str, Any] | None = None,
        reset_options: Sequence[str] = (),
        max_episode_steps: int | None = None,
    ) -> None:
        self._reset, self._step = plain_function("reset", reset), plain_function("step", step)
        self._observe = None if observe is None else plain_function("observe", observe)
        self.observation_space = _checked_space("observation_space", observation_space)
        self.action_space = _checked_space("action_space", action_space)
        self.max_episode_steps = _checked_limit(max_episode_steps)
        self.reset_options = tuple(reset_options)
        self._state, self._params = fields.record_of("state", state), fields.record_of("params", params or {})
        if both := sorted(set(state) & set(params or ())):
            raise ValueError(f"{both[0]!r} is a field of both state and params; rename one")
        if isinstance(reset_options, str) or not set(reset_options) <= set(params or ()):
            raise ValueError(f"reset_options must list names from params, but is {reset_options!r}")
        if observe is None:
            self._require_observable_state()

    @staticmethod
    def builtin(env_id: str, **settings: Any) -> "CompiledEnv":
        """The factory of a built-in env.

        From the same state and action, the next state, observation and reward agree with Gymnasium's within
        1e-6, absolute plus relative. Whole trajectories drift apart by rounding, and Acrobot's do so quickly.
        As in Gymnasium, reset bounds that are reversed or not finite are an error, and a CartPole that is
        stepped past its end is paid for its first fall only.

        Args:
            env_id: "shmvec/" and then "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0" or
                "MountainCarContinuous-v0". Any other raises Gymnasium's `NameNotFound`.
            **settings: As for `configured`.
        """
        return _built_in(env_id).configured(**settings)

    def configured(self, **settings: Any) -> Self:
        """A copy with other settings, which shares the compiled code. With none it is this factory itself.

        Args:
            **settings: Values for params, or `max_episode_steps`. An unknown name is a `TypeError`.
        """
        if settings.pop("render_mode", None) is not None:
            raise ValueError("compiled envs draw nothing; render Gymnasium's own env instead")
        if not settings:
            return self
        other = copy.copy(self)
        other.max_episode_steps = _checked_limit(settings.pop("max_episode_steps", self.max_episode_steps))
        other._params, known = self._params.copy(), fields.names_of(self._params)
        for name, value in settings.items():
            if name not in known:
                raise TypeError(f"unknown setting {name!r}; the env takes {[*known, 'max_episode_steps']}")
            fields.assign(other._params, 0, name, value)
        return other

    def __call__(self, **settings: Any) -> gymnasium.Env[Any, Any]:
        """Build one `gymnasium.Env`, which is stepped from Python and can be wrapped, copied and pickled.

        Args:
            **settings: As for `configured`.
        """
        env = SingleEnv(EnvRows(self.configured(**settings), 1), 0)
        env.observation_space, env.action_space = copy.deepcopy((self.observation_space, self.action_space))
        return env

    def make_block(self, envs: range) -> Block:
        return CompiledBlock(EnvRows(self, len(envs)))

    def default_workers(self, num_envs: int, cores: int) -> int:
        """How many workers make stepping faster, by timing a few steps. Results never depend on it."""
        seconds = num_envs * self._seconds_per_step(min(num_envs, _PROBE_ENVS))
        workers = min(cores, int(seconds / _WORKER_SECONDS))
        return workers if workers > 1 else 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CompiledEnv) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((self._reset, self._step, self._observe))

    def __getstate__(self) -> dict[str, Any]:
        """Without compiled code: a worker finds that in the disk cache."""
        return {name: value for name, value in vars(self).items() if name != "_loops"}

    def _identity(self) -> tuple[Any, ...]:
        records = [
            (record.dtype, [record[name].tobytes() for name in fields.names_of(record)])
            for record in (self._state, self._params)
        ]
        settings = self.observation_space, self.action_space, self.reset_options, self.max_episode_steps
        return self._reset, self._step, self._observe, records, settings

    @functools.cached_property
    def _loops(self) -> Loops:
        state, params, space = self._state.dtype, self._params.dtype, self.observation_space
        discrete = self.action_space.dtype.kind != "f"
        action = fields.boxed(np.dtype(np.int64 if discrete else np.float64), self.action_space.shape)
        obs = fields.boxed(space.dtype, space.shape or (1,))
        outcome = np.dtype(np.float64), np.dtype(bool)
        return Loops(
            compile_loop("reset", self._reset, [state, params, STREAM]),
            compile_loop("step", self._step, [state, params, action, STREAM, *outcome]),
            self._observe and compile_loop("observe", self._observe, [state, params, obs]),
            action,
            obs,
        )

    def _require_observable_state(self) -> None:
        space, record = self.observation_space, self._state.dtype
        dtype, *others = {record[name].base for name in record.names or ()}
        size = record.itemsize // dtype.itemsize
        if others or size != math.prod(space.shape) or (dtype.kind == "f" and space.dtype.kind != "f"):
            raise ValueError(
                f"without `observe`, the state must be {math.prod(space.shape)} numbers of one dtype that "
                f"fit {space}, but it is {record}; pass a function observe(state, params, obs)"
            )

    def _seconds_per_step(self, count: int) -> float:
        envs, space = EnvRows(self, count), copy.deepcopy(self.action_space)
        actions = np.array([space.sample() for _ in range(8)])[np.arange(count) % 8]
        outcome = np.zeros(count), np.zeros(count, bool), np.zeros(count, bool)
        obs, times = np.zeros((count, *self.observation_space.shape), self.observation_space.dtype), []
        with contextlib.suppress(EnvsFailed):  # It may refuse random actions. That is no error of the user's.
            envs.reset(envs.all)
            for _ in range(_PROBE_STEPS):
                start = time.perf_counter()
                envs.step(envs.all, actions, outcome, DUE)
                envs.observe(envs.all, obs)
                times.append(time.perf_counter() - start)
        return min(times, default=0.0) / count


@functools.cache
def _built_in(env_id: str) -> CompiledEnv:
    """One instance for each id, so that its loops are loaded once."""
    from shmvec.compiled.classic import BUILT_IN

    if env_id not in BUILT_IN:
        raise gymnasium.error.NameNotFound(
            f"there is no built-in env {env_id!r}; choose from {', '.join(BUILT_IN)}"
        )
    return CompiledEnv(**BUILT_IN[env_id])


def _checked_space(name: str, space: Any) -> Any:
    if not (isinstance(space, _ARRAY_SPACES) and fields.is_numeric(space.dtype) and all(space.shape)):  # type: ignore[arg-type]
        raise TypeError(
            f"{name} must be a Box, Discrete, MultiDiscrete or MultiBinary that is neither empty nor "
            f"float16, not {space!r}; flatten a nested space into one Box"
        )
    return space


def _checked_limit(steps: Any) -> int | None:
    return None if steps is None else check_integer("max_episode_steps", steps, 1, MOST_STEPS)
