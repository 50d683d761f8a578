"""One row of a compiled env, seen as an ordinary Gymnasium env."""

import contextlib
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np

from shmvec.buffers.tree import Array
from shmvec.compiled import fields
from shmvec.compiled.rows import EnvRows
from shmvec.envs.block import EnvsFailed
from shmvec.errors import MismatchError


class SingleEnv(gymnasium.Env[Any, Any]):
    """Its fields of state and its params are attributes. What is read of them is a copy."""

    def __init__(self, envs: EnvRows, row: int) -> None:
        self._envs, self._row, self._rows = envs, row, np.array([row])
        self.observation_space, self.action_space = envs.env.observation_space, envs.env.action_space
        self.metadata = {"render_modes": []}

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        with _own_errors():
            self._envs.reset(self._rows, [seed], [options])
            return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        envs, row, action = self._envs, self._row, np.array(action)
        if action.shape != (shape := self.action_space.shape):
            raise MismatchError(f"the action has shape {action.shape}, but its space says {shape}")
        rewards, terminated, truncated = outcome = self._columns(float), self._columns(), self._columns()
        with _own_errors():
            envs.require_reset(self._rows)
            envs.step(self._rows, action[None], outcome)
            return self._observe(), rewards.item(row), terminated.item(row), truncated.item(row), {}

    def render(self) -> None:
        """Compiled envs draw nothing."""

    def __getattr__(self, name: str) -> Any:
        if (records := self._holder(name)) is None:
            raise AttributeError(self._no_such(name))
        return records[name][self._row].copy()

    def __setattr__(self, name: str, value: Any) -> None:
        if (records := self._holder(name)) is not None:
            fields.assign(records, self._row, name, value)
        elif name.startswith("_") or name in fields.RESERVED:
            super().__setattr__(name, value)
        else:  # The compiled code would never see it.
            raise AttributeError(self._no_such(name))

    def _holder(self, name: str) -> Array | None:
        tables = () if name.startswith("_") else (self._envs.states, self._envs.params)
        return next((records for records in tables if name in fields.names_of(records)), None)

    def _no_such(self, name: str) -> str:
        if name.startswith("_"):  # Asked for while unpickling, when there are no fields yet.
            return name
        known = [*fields.names_of(self._envs.states), *fields.names_of(self._envs.params)]
        return f"this compiled env has no field {name!r}; it has {', '.join(known)}"

    def _columns(self, dtype: Any = bool, shape: Any = ()) -> Array:
        """An array with rows up to this env's, since kernels index by row. Only that row is used."""
        return np.empty((self._row + 1, *shape), dtype)

    def _observe(self) -> Any:
        obs = self._columns(self.observation_space.dtype, self.observation_space.shape)
        self._envs.observe(self._rows, obs)
        return obs[self._row].copy()


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except EnvsFailed as failed:
        (error,) = failed.errors.values()
        raise error from None
