"""Many copies of a compiled env, a row for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.error import ResetNeeded

from shmvec.buffers.tree import Array, Leaf
from shmvec.compiled import episodes, fields
from shmvec.compiled.definition import EnvDefinition
from shmvec.compiled.episodes import MOST_STEPS, NEVER_RESET, UNDER_WAY
from shmvec.compiled.streams import seed_stream, unseeded_streams
from shmvec.envs.block import EnvsFailed, for_each_env
from shmvec.errors import MismatchError


class EnvRows:
    """`rows` are ascending int64 arrays. A method that an env made fail raises `EnvsFailed`."""

    def __init__(self, env: EnvDefinition, count: int) -> None:
        self.env, self._loops = env, env._loops
        self._reset, self._step, self._observe = (loop and _entry(loop) for loop in self._loops[:3])
        self.states, self.params = env._state.repeat(count), env._params.repeat(count)
        self.phases = np.full(count, NEVER_RESET, np.uint8)
        self.running = np.zeros(1, np.int64)  #: The row in progress.
        self.all = np.arange(count)
        self._streams = unseeded_streams(count)
        self._elapsed = np.zeros(count, np.int32)
        self._limit = env.max_episode_steps or MOST_STEPS + 1
        self._actions = _Actions(env.action_space, self._loops.action, count)
        space = env.observation_space
        # One observation as one item. numpy scatters those several times as fast as it does short rows.
        self._obs_item = np.dtype((np.void, space.dtype.itemsize * math.prod(space.shape)))
        self._one_run, self._runs = np.array([[0, count]], np.uint64), np.zeros((count, 2), np.uint64)
        # Each run yields one more than it has idle envs.
        self._acting, self._due = np.zeros((2 * count, 2), np.uint64), np.zeros(count, np.int64)
        if self._observe is None:
            self._as_obs = self.states.view(self.states.dtype[0].base).reshape(count, *space.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some arrays are views of others, and a plain copy would not keep that."""
        return EnvRows, (self.env, len(self.all)), self.saved_arrays()

    def __setstate__(self, arrays: Sequence[Array]) -> None:
        for own, given in zip(self.saved_arrays(), arrays, strict=True):
            own[:] = given

    def reset(self, rows: Array, seeds: Sequence[Any] = (), options: Sequence[Any] = ()) -> None:
        """Begin episodes. `seeds` and `options` are empty, or have an entry or None for each row."""
        for row, seed in zip(rows.tolist() if seeds else (), seeds, strict=True):
            if seed is not None:
                seed_stream(self._streams, row, seed)
        self._reset_states(rows, options)
        self._elapsed[rows], self.phases[rows] = 0, UNDER_WAY

    def step(
        self,
        rows: Array,
        actions: Array,
        outcome: tuple[Array, Array, Array],
        after_end: int = UNDER_WAY,
        options: Mapping[int, Any] | None = None,
        all_under_way: bool = False,
    ) -> None:
        """Step `rows`; those that are due are reset instead, with their `options`.

        `outcome` takes the rewards and both flags. Envs whose episode ends get the phase `after_end`.
        A caller that knows every env to be under way says so, and saves the search for those that are not.
        """
        runs, phases, elapsed = self._runs_of(rows), self.phases, self._elapsed
        rewards, terminated, truncated = outcome
        taken = self._actions.take(rows, actions, phases)
        if all_under_way:
            acting, due = runs, 0
        else:
            count, due = episodes.set_aside(
                runs, phases, elapsed, rewards, terminated, self._acting, self._due
            )
            acting = self._acting[:count]
        self._run(self._step, acting, taken, self._streams, rewards, terminated)
        if due:
            rows = self._due[:due]
            self._reset_states(rows, [options.get(row) for row in rows.tolist()] if options else ())
        episodes.settle(runs, phases, elapsed, self._limit, after_end, terminated, truncated)

    def observe(self, rows: Array, obs: Array) -> None:
        """Write into these rows of `obs`, which is contiguous."""
        if self._observe is not None:
            self._run(self._observe, self._runs_of(rows), np.frombuffer(obs, self._loops.obs))
        elif len(rows) == len(self.all):
            obs[...] = self._as_obs
        else:
            taken = self._as_obs.take(rows, 0).astype(obs.dtype, copy=False)
            np.frombuffer(obs, self._obs_item)[rows] = np.frombuffer(taken, self._obs_item)

    def require_reset(self, rows: Array) -> None:
        if len(never_reset := rows[self.phases[rows] == NEVER_RESET]):
            raise EnvsFailed({never_reset.item(0): ResetNeeded("the env was never reset; call reset first")})

    def cancel_due(self) -> None:
        self.phases[self.phases != NEVER_RESET] = UNDER_WAY

    def saved_arrays(self) -> tuple[Array, ...]:
        """Together, their rows are all of an env's state."""
        return self.states, self.params, self.phases, self._streams, self._elapsed

    def _runs_of(self, rows: Array) -> Array:
        if len(rows) == len(self.all):
            return self._one_run
        return self._runs[: episodes.group(rows, self._runs)]

    def _reset_states(self, rows: Array, options: Sequence[Any]) -> None:
        if not options or all(given is None for given in options):
            return self._run(self._reset, rows, self._streams)
        usual = self.params[rows]
        try:
            listed = rows.tolist()
            for_each_env(self._apply_options, listed, list(zip(listed, options, strict=True)))
            self._run(self._reset, rows, self._streams)
        finally:
            for name in self.env.reset_options:
                self.params[name][rows] = usual[name]

    def _apply_options(self, row_and_options: tuple[int, Any]) -> None:
        row, options = row_and_options
        known = self.env.reset_options
        if options is not None and not (isinstance(options, Mapping) and set(options) <= set(known)):
            raise ValueError(f"the reset options are {options!r}, but the env takes only {list(known)}")
        for name, value in (options or {}).items():
            fields.assign(self.params, row, name, value)

    def _run(self, loop: Any, rows: Array, *columns: Array) -> None:
        try:
            loop(rows, self.running, self.states, self.params, *columns)
        except Exception as error:
            raise EnvsFailed({self.running.item(): error}) from None


def _entry(loop: Any) -> Any:
    """The loop's one compiled form. Calling that skips numba's look-up by type, which is slow for records."""
    return loop.get_overload(*loop.signatures)


class _Actions:
    """Actions as the kernel takes them: contiguous, in int64 or float64, and in range if discrete."""

    def __init__(self, space: Any, record: np.dtype[Any], count: int) -> None:
        self._space, self._record = space, record
        self._own = np.zeros((count, *space.shape), record[0].base)
        self._leaf = Leaf((), "the action", self._own.dtype, space.shape)
        self._bounds: list[Array] = []
        if not isinstance(space, spaces.Box):
            low = getattr(space, "start", 0)
            size = 2 if isinstance(space, spaces.MultiBinary) else getattr(space, "nvec", None)
            edges = low, low + np.int64(space.n if size is None else size) - 1
            self._bounds = [np.full(space.shape, edge, np.int64).ravel() for edge in edges]
            self._own[:] = low

    def take(self, rows: Array, column: Array, phases: Array) -> Array:
        """A record for each env. Those that are not under way ignore theirs, which may be anything."""
        values, whole = self._own, len(rows) == len(self._own)
        if whole and column.dtype == values.dtype and column.flags.c_contiguous:
            values = column
        elif column.dtype.kind in "bi" or column.dtype.kind == values.dtype.kind:
            values[... if whole else rows] = column
        else:
            acting = phases[rows] == UNDER_WAY
            values[rows[acting]] = self._convert(rows[acting], column[acting])
        if self._bounds and episodes.any_outside(values.ravel(), *self._bounds):
            (low, high), flat = self._bounds, values[rows].reshape(len(rows), -1)
            outside = ((flat < low) | (flat > high)).any(axis=1)
            for row in rows[outside & (phases[rows] == UNDER_WAY)][:1].tolist():
                error = MismatchError(f"the action is {values[row]}, which is not in {self._space}")
                raise EnvsFailed({row: error})
        return np.frombuffer(values, self._record)

    def _convert(self, rows: Array, column: Array) -> Any:
        try:
            return self._leaf.cast(column)
        except MismatchError:
            return for_each_env(self._leaf.conform, rows.tolist(), list(column))
