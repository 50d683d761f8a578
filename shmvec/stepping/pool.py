"""Pool: the engine's own interface."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.stepping.first_ready import FirstReady
from shmvec.stepping.owner import StepperOwner
from shmvec.stepping.results import Batch, Result
from shmvec.stepping.selection import Selection
from shmvec.stepping.stepper import Stepper
from shmvec.workers.gate import exclusive
from shmvec.workers.options import Autoreset, AutoresetName, PoolOptions, check_integer, check_seconds

EnvIds = int | Sequence[int] | Array | None


class EnvOwner(StepperOwner):
    """An owner whose callers can reach into its envs."""

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, or of the outermost wrapper that has it."""
        return self._apply(access.call, (name, args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> list[Any]:
        """A copy of each env's attribute, from the outermost wrapper that has it. Nothing is called."""
        return self._apply(access.get, (name,), env_ids)

    def set_attr(self, name: str, value: Any, env_ids: EnvIds = None) -> None:
        """Give each env its own copy of `value`, on the layer that owns the name, else on the env itself."""
        self._apply(access.set_on_owner, (name, value), env_ids, key=name)

    def _apply(self, function: Callable[..., Any], args: Any, env_ids: EnvIds, key: Any = None) -> list[Any]:
        selection = self._stepper.select(env_ids)
        count = self._stepper.num_envs if selection is None else len(selection.env_ids)
        return self._stepper.apply(function, [args] * count, selection, key=key)


class Pool(EnvOwner):
    """Envs in worker processes, stepped together, in subsets, or as each becomes ready.

    `observation_space` and `action_space` are those of one env. Wherever `env_ids` is given,
    arguments and results have one entry for each of those envs, in that order; None means all.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        batch_size: int | None = None,
        autoreset_mode: Autoreset = "SameStep",
        **options: Unpack[PoolOptions],
    ) -> None:
        """`batch_size` is how many envs `recv` returns; by default all."""
        if batch_size is not None:
            check_integer(
                "batch_size", batch_size, 1, len(env_fns) if isinstance(env_fns, Sequence) else np.inf
            )
        self._stepper = stepper = Stepper(env_fns, options, autoreset_mode=autoreset_mode)
        self.num_envs = stepper.num_envs
        self.batch_size = check_integer("batch_size", batch_size or self.num_envs, 1, self.num_envs)
        self.autoreset_mode: AutoresetName = stepper.autoreset_mode
        self.observation_space, self.action_space = stepper.specs[0][:2]
        self._gate = stepper.gate
        self._ready = FirstReady(stepper, self.batch_size)

    @exclusive
    def reset(
        self, seed: Any = None, options: Any = None, env_ids: EnvIds = None, *, keep_options: bool = False
    ) -> Batch:
        """Reset envs, dropping any result of theirs that is in flight or ready.

        An integer `seed` gives env i `seed + i`. `seed` and `options` may also be lists. With
        `keep_options`, automatic resets get the options too, until such a reset replaces them.
        """
        selection = self._stepper.select(env_ids)
        self._ready.discard(seed, options, selection)
        batch = self._batch(self._stepper.reset(seed, options, selection), selection)
        if keep_options:
            self._stepper.keep_options(options, selection)
        return batch

    @exclusive
    def step(self, actions: Any, env_ids: EnvIds = None) -> Batch:
        """Step envs, and wait for exactly those."""
        selection = self._stepper.select(env_ids)
        self._ready.require_idle(selection)
        return self._batch(self._stepper.step(actions, selection), selection)

    @exclusive
    def async_reset(self, seed: Any = None, options: Any = None, env_ids: EnvIds = None) -> None:
        """Start a `reset`, whose results come from `recv`."""
        self._ready.reset(seed, options, env_ids)

    @exclusive
    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a `step`, whose results come from `recv`."""
        self._ready.send(actions, env_ids)

    @exclusive
    def recv(self, timeout: float | None = None) -> Batch:
        """Wait for `batch_size` envs, whichever are ready first. A timeout loses nothing."""
        return self._ready.recv(check_seconds("timeout", timeout, zero=True))

    @exclusive
    def pending(self) -> Array:
        """The ids of the envs that have been sent off and not yet received."""
        return np.flatnonzero(self._ready.busy())

    def _batch(self, result: Result, selection: Selection | None) -> Batch:
        return Batch(*result, np.arange(self.num_envs) if selection is None else selection.env_ids.copy())
