"""Pool: steps all envs, a subset, or those that are ready first."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.stepping.first_ready import FirstReady
from shmvec.stepping.owner import StateOwner, StepperOwner
from shmvec.stepping.results import Batch, Result
from shmvec.stepping.selection import Selection
from shmvec.stepping.state_format import State
from shmvec.stepping.stepper import Stepper
from shmvec.workers.gate import exclusive
from shmvec.workers.options import Autoreset, AutoresetName, PoolOptions, check_integer, check_seconds

EnvIds = int | Sequence[int] | Array | None


class EnvOwner(StepperOwner):
    """Adds `call`, `get_attr` and `set_attr`."""

    def call(self, name: str, /, *args: Any, env_ids: EnvIds = None, **kwargs: Any) -> list[Any]:
        """Call a method of each env, or of the outermost wrapper that has it.

        If it raises, the exception is raised here and the envs live on. A restarted env does not get the call
        again.

        Args:
            name: The method's name.
            *args, **kwargs: Its arguments, the same for each env. They must be picklable.
            env_ids: An env's index, or several; None for all.

        Returns:
            A list with a copy of each result, in the order of `env_ids`.
        """
        return self._apply(access.call, (name, args, kwargs), env_ids)

    def get_attr(self, name: str, env_ids: EnvIds = None) -> list[Any]:
        """A list with a copy of each env's attribute, from the outermost wrapper that has it.

        Args:
            name: The attribute's name. A method is not called.
            env_ids: An env's index, or several; None for all.
        """
        return self._apply(access.get, (name,), env_ids)

    def set_attr(self, name: str, value: Any, env_ids: EnvIds = None) -> None:
        """Set an attribute on the wrapper or env that has it, or else on the innermost env.

        A restarted env gets it again.

        Args:
            name: The attribute's name.
            value: Each env gets its own copy. A list is one value, and is not spread over the envs.
            env_ids: An env's index, or several; None for all.
        """
        self._apply(access.set_on_owner, (name, value), env_ids, key=name)

    def _apply(self, function: Callable[..., Any], args: Any, env_ids: EnvIds, key: Any = None) -> list[Any]:
        selection = self._stepper.select(env_ids)
        count = self._stepper.num_envs if selection is None else len(selection.env_ids)
        return self._stepper.calls.apply(function, [args] * count, selection, key=key)


class Pool(EnvOwner, StateOwner):
    """Envs in worker processes, stepped together, in subsets, or as each becomes ready.

    Wherever `env_ids` is given, arguments and results have one entry for each of those envs, in that order. A
    repeated or unknown id is a `UsageError`. Everything that it returns is the caller's to keep and to
    change. Use a pool from one thread at a time.

    Args:
        env_fns: A function for each of the N envs, which builds it in a worker. All envs need equal spaces.
        batch_size: The most envs that `recv` returns, from 1 to N; by default all.
        autoreset_mode: When an env whose episode has ended is reset: in the "SameStep", in the "NextStep",
            which ignores its action, or only by `reset` if "Disabled". Gymnasium's `AutoresetMode` works too.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        num_envs: N.
        observation_space, action_space: Those of one env.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        *,
        batch_size: int | None = None,
        autoreset_mode: Autoreset = "SameStep",
        **options: Unpack[PoolOptions],
    ) -> None:
        if batch_size is not None:
            check_integer(
                "batch_size", batch_size, 1, len(env_fns) if isinstance(env_fns, Sequence) else np.inf
            )
        self._stepper = stepper = Stepper(
            env_fns, options, autoreset_mode=autoreset_mode, vector_rewards=True, copyable=True
        )
        self.num_envs = stepper.num_envs
        batch_size = check_integer("batch_size", batch_size or self.num_envs, 1, self.num_envs)
        self.autoreset_mode: AutoresetName = stepper.autoreset_mode
        self.observation_space, self.action_space = stepper.specs[0][:2]
        self._gate = stepper.gate
        self._ready = FirstReady(stepper, batch_size)

    @property
    def batch_size(self) -> int:
        """The most envs that `recv` returns. It can be set, from 1 to N, even while envs are pending."""
        return self._ready.batch_size

    @batch_size.setter
    @exclusive
    def batch_size(self, batch_size: int) -> None:
        self._ready.resize(check_integer("batch_size", batch_size, 1, self.num_envs))

    @exclusive
    def reset(
        self, seed: Any = None, options: Any = None, env_ids: EnvIds = None, *, keep_options: bool = False
    ) -> Batch:
        """Reset envs and wait for them. Any result of theirs that is in flight or ready is dropped.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
            options: One dict for each env's `reset`, or a list with an entry for each env.
            env_ids: An env's index, or several; None for all.
            keep_options: Whether automatic resets get the options too, until another such reset replaces
                them.

        Returns:
            A `Batch` of first observations and infos, with zero rewards and flags.
        """
        selection = self._stepper.select(env_ids)
        self._ready.discard(seed, options, selection)
        batch = self._batch(self._stepper.reset(seed, options, selection), selection)
        if keep_options:
            self._stepper.calls.keep_options(options, selection)
        return batch

    @exclusive
    def step(self, actions: Any, env_ids: EnvIds = None) -> Batch:
        """Step envs and wait for exactly those. Stepping an env that is pending is a `UsageError`.

        Args:
            actions: Nested as the space is, with an array, list or tensor at each leaf that has a row for
                each env. Each env gets its own copy, in the dtype given. A wrong count or shape is a
                `ValueError`, and no env steps. Bounds are not checked.
            env_ids: An env's index, or several; None for all.

        Returns:
            A `Batch` with a row for each of those envs.
        """
        selection = self._stepper.select(env_ids)
        self._ready.require_idle(selection)
        return self._batch(self._stepper.step(actions, selection), selection)

    @exclusive
    def async_reset(self, seed: Any = None, options: Any = None, env_ids: EnvIds = None) -> None:
        """Start a reset, whose results come from `recv`. Earlier results of those envs are dropped.

        Args:
            seed, options, env_ids: As for `reset`.
        """
        self._ready.reset(seed, options, env_ids)

    @exclusive
    def send(self, actions: Any, env_ids: EnvIds = None) -> None:
        """Start a step, whose results come from `recv`. Sending to an env that is pending is a `UsageError`.

        Args:
            actions: As for `step`. They are copied before this returns.
            env_ids: An env's index, or several; None for all. It is usually the `env_ids` of the last `recv`.
        """
        self._ready.send(actions, env_ids)

    @exclusive
    def recv(self, timeout: float | None = None, *, at_least: int | None = None) -> Batch:
        """Wait for the envs that are ready first. Ready envs come in the order of sending.

        A worker steps its envs one after another. With a `batch_size` of up to 4, each is ready as soon as it
        has stepped. With a larger one, a worker's envs become ready in groups of a few milliseconds' work.

        Args:
            timeout: Seconds to wait; None for no limit.
            at_least: How many envs to wait for, from 0 to `batch_size`, which is the default. 0 never waits.
                With `num_workers=0`, envs step inside this call, so even then some do.

        Returns:
            A `Batch` of the envs that are ready then, from `at_least` up to `batch_size` rows. Its `env_ids`
            tell which envs they are. A batch of no rows has the usual shapes and dtypes, and empty infos.

        Raises:
            EnvTimeoutError: The time ran out. Nothing is lost, so `recv` can be called again.
            UsageError: Fewer than `at_least` envs are pending.
        """
        most = self._ready.batch_size
        at_least = most if at_least is None else check_integer("at_least", at_least, 0, most)
        return self._ready.recv(check_seconds("timeout", timeout, zero=True), at_least)

    @exclusive
    def pending(self) -> Array:
        """A new int64 array of the ids, ascending, of the envs that were sent and are not yet received."""
        return self._ready.pending()

    @exclusive
    def state_dict(self, env_ids: EnvIds = None) -> dict[str, Any]:
        """Save all that decides what envs do next, for `load_state_dict`.

        That is each env with its wrappers and generators, any reset that is due, and kept reset options.
        Without `env_ids`, the global generators of the worker processes are saved too.

        Args:
            env_ids: An env's index, or several; None for all.

        Returns:
            A new dict of plain values, which `pickle`, `torch.save` and `torch.load` take.

        Raises:
            UsageError: An env cannot be saved exactly, or is pending.
        """
        selection = self._stepper.select(env_ids)
        self._ready.require_idle(selection)
        return self._save(selection)

    @exclusive
    def load_state_dict(self, state: Mapping[str, Any], env_ids: EnvIds = None) -> None:
        """Put saved envs in the place of these, so that the same actions give the same results.

        Any result of theirs that is in flight or ready is dropped. The pool may have another `num_workers`
        than the one that was saved. A state holds pickles, so load only your own. An env that is restarted
        later gets this state again, for its settings, and is then reset.

        Args:
            state: What `state_dict` returned, in this process or any other.
            env_ids: Where each env of the state goes, in order; None for all.

        Raises:
            UsageError: The state is of other envs, of a newer format, or damaged. Nothing has changed.
        """
        self._load(State.from_dict(state), self._stepper.select(env_ids))

    @exclusive
    def copy_env(self, source: int, targets: EnvIds) -> None:
        """Put one env's state into others, in any worker. Given the same actions, all then step alike.

        The copies include the source's generators. Results of the targets that are pending are dropped.

        Args:
            source: The index of the env to copy. It must not be pending.
            targets: An env's index, or several; None for all. The source may be among them.

        Raises:
            UsageError: The source cannot be saved exactly, or a target is another kind of env. Nothing has
                changed.
        """
        stepper = self._stepper
        one = stepper.select(check_integer("source", source, 0, self.num_envs - 1))
        selection = stepper.select(targets) or stepper.selector.everything
        self._ready.require_idle(one)
        state, count = stepper.states.save(one), len(selection.env_ids)
        self._load(state._replace(envs=state.envs * count, seeds=state.seeds * count), selection)

    def _load(self, state: State, selection: Selection | None) -> None:
        load_envs = self._stepper.states.loader(state, selection)
        self._ready.discard(None, None, selection)
        load_envs()

    def _batch(self, result: Result, selection: Selection | None) -> Batch:
        return Batch(*result, (selection or self._stepper.selector.everything).env_ids.copy())
