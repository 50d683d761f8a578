"""The drop-in for Gymnasium's AsyncVectorEnv."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
from gymnasium import Space
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import VectorEnv, utils
from gymnasium.vector.async_vector_env import AsyncState

from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.envs.rewards import common_reward_space, without_reward_keys
from shmvec.envs.spaces import same_space
from shmvec.errors import ShmvecError
from shmvec.stepping.owner import StateOwner
from shmvec.stepping.results import Result
from shmvec.stepping.stepper import Stepper
from shmvec.vector.versions import LEGACY, AutoresetMode, read_infos, set_attribute
from shmvec.workers.options import Autoreset, PoolOptions, check_integer, check_seconds

_IDLE = AsyncState.DEFAULT

ResetOptions = dict[str, Any] | Sequence[dict[str, Any] | None] | None


class ShmVectorEnvOptions(PoolOptions, total=False):
    """Every keyword of `ShmVectorEnv`, as `make_vec` takes them."""

    shared_memory: bool
    copy: bool
    context: str | None
    daemon: bool
    worker: None
    observation_mode: str | tuple[Space[Any], Space[Any]]
    autoreset_mode: Autoreset
    max_concurrency: int | None


class ShmVectorEnv(StateOwner, VectorEnv):
    """A `gymnasium.vector.VectorEnv` with the arguments and methods of `AsyncVectorEnv`.

    A worker holds several envs. Everything that it returns is the caller's to keep and to change. The layout
    of infos and the default autoreset mode are those of the installed Gymnasium. Under 0.29 the second and
    third arguments are `observation_space` and `action_space`, which must be None or equal those of the envs.

    Where Gymnasium's two classes disagree it follows `SyncVectorEnv`, except that "Disabled" steps a finished
    env. All spaces work, nested in any way. An observation of the wrong shape, or with a value that its
    integer dtype cannot hold, is an error. Envs may start processes. There is no `parent_pipes` or
    `error_queue`.

    From Gymnasium 1.0 on, the envs' action spaces may differ in their bounds. `action_space` then has each
    env's own. `single_action_space` is that of env 0, so clip or rescale actions inside each env, and not
    with a vector wrapper.

    Between an `*_async` call and its `*_wait`, other calls raise `AlreadyPendingCallError`. A `*_wait` with
    nothing pending raises `NoAsyncCallError`, and a call after `close` raises `ClosedEnvironmentError`.

    Args:
        env_fns: A function for each of the N envs, which builds it in a worker.
        shared_memory, copy, daemon: Accepted and ignored.
        context: The option `start_method`, which it overrides. The default is a clean interpreter, not fork.
        worker: Must be None, since a custom worker relies on `AsyncVectorEnv`'s pipes.
        observation_mode: "same" if all envs have equal observation spaces, "different" if their bounds
            differ, or the pair (batched space, single space). "different" needs Gymnasium 1.0.
        autoreset_mode: "NextStep", "SameStep", "Disabled", or Gymnasium's `AutoresetMode`. It works under
            every version of Gymnasium, as "reset_mask" does.
        max_concurrency: The most workers to start; None for no limit.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.

    Attributes:
        observations: Those of the latest reset or step, or those that were saved with a state that is loaded.
        reward_space: That of one env, as in MO-Gymnasium's vector envs. It is there only if every env has
            one, of the same shape and of two or more numbers.
    """

    if TYPE_CHECKING or not LEGACY:

        def __init__(
            self,
            env_fns: Sequence[Callable[[], Any]],
            shared_memory: bool = True,
            copy: bool = True,
            context: str | None = None,
            daemon: bool = True,
            worker: None = None,
            observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
            autoreset_mode: Autoreset = "NextStep",
            max_concurrency: int | None = None,
            **options: Unpack[PoolOptions],
        ) -> None:
            self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
            self.context, self.daemon, self.worker = context, daemon, worker
            self._start(observation_mode, autoreset_mode, max_concurrency, options)

        @property  # type: ignore[misc]
        def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
            """A copy of each env's generator. Drawing from one does not affect the env."""
            return self.get_attr("np_random")

        @property
        def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
            """The seed of each env's generator."""
            return self.get_attr("np_random_seed")

    else:

        def __init__(
            self,
            env_fns: Sequence[Callable[[], Any]],
            observation_space: Space[Any] | None = None,
            action_space: Space[Any] | None = None,
            shared_memory: bool = True,
            copy: bool = True,
            context: str | None = None,
            daemon: bool = True,
            worker: None = None,
            *,
            observation_mode: str | tuple[Space[Any], Space[Any]] = "same",
            autoreset_mode: Autoreset = "SameStep",
            max_concurrency: int | None = None,
            **options: Unpack[PoolOptions],
        ) -> None:
            self.env_fns, self.shared_memory, self.copy = env_fns, shared_memory, copy
            self.context, self.daemon, self.worker = context, daemon, worker
            self.is_vector_env, self.closed, self.viewer = True, False, None
            self._start(observation_mode, autoreset_mode, max_concurrency, options)
            for name, given in ("observation_space", observation_space), ("action_space", action_space):
                if given is not None and not same_space(given, own := getattr(self, f"single_{name}")):
                    self.close()
                    raise ShmvecError(f"{name} is {given}, but the envs have {own}; leave the argument out")

    def _start(
        self, observation_mode: Any, autoreset_mode: Any, max_concurrency: int | None, options: Any
    ) -> None:
        if self.worker is not None:
            raise ValueError("a custom `worker` speaks AsyncVectorEnv's pipe protocol; use a wrapper instead")
        if max_concurrency is not None:
            check_integer("max_concurrency", max_concurrency, 1)
        _check_observation_mode(observation_mode)
        self.observation_mode, self.max_concurrency = observation_mode, max_concurrency
        self.autoreset_mode = AutoresetMode(autoreset_mode)
        self._stepper = stepper = Stepper(
            self.env_fns,
            options if self.context is None else options | {"start_method": self.context},
            autoreset_mode=self.autoreset_mode,
            read_infos=read_infos,
            equal_spaces=["action_space"] * LEGACY + ["observation_space"] * (observation_mode == "same"),
            most_workers=max_concurrency,  # A worker is inside one env at a time.
            vector_rewards=True,
            cast_rewards=True,  # As MO-Gymnasium's vector envs do.
            copyable=True,
        )
        self.num_envs = stepper.num_envs
        self.single_observation_space, self.single_action_space, metadata, self.render_mode = stepper.specs[0]
        self.metadata = without_reward_keys(metadata) | {"autoreset_mode": self.autoreset_mode}
        try:
            self.action_space = _batched_action_space([spec.action_space for spec in stepper.specs])
        except BaseException:
            stepper.close()
            raise
        if (reward_space := common_reward_space(stepper.specs)) is not None:
            self.reward_space = reward_space
        if isinstance(observation_mode, tuple):
            self.observation_space, self.single_observation_space = observation_mode
        elif observation_mode == "same":
            self.observation_space = utils.batch_space(self.single_observation_space, self.num_envs)
        else:
            singles = [spec.observation_space for spec in stepper.specs]
            self.observation_space = utils.batch_differing_spaces(singles)
        self.observations: Any = None  #: The latest result.
        self._state = _IDLE
        self._pending: Any = None

    def reset(
        self, *, seed: Any = None, options: ResetOptions = None, keep_options: bool = False
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the envs and wait for them.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env. None seeds nothing.
                A numpy integer is refused, as in Gymnasium.
            options: One dict for each env's `reset`, or a list with an entry for each env. In a single dict,
                "reset_mask", a bool array [N] with at least one true entry, chooses the envs to reset; the
                others give their current observations again.
            keep_options: Whether the automatic resets of the envs that are reset get their options too, until
                another such reset replaces them. Gymnasium's vector wrappers do not pass this keyword on.

        Returns:
            Observations [N, ...], nested as the space is, and infos in Gymnasium's layout.
        """
        self._require_idle("reset")
        self.observations, *_, infos = self._stepper.finish(self._start_reset(seed, options, keep_options))
        return self.observations, infos

    def step(self, actions: Any) -> Result:
        """Step every env and wait for all.

        Args:
            actions: Nested as the space is, with an array, list or tensor at each leaf that has a row for
                each env. Each env gets its own copy, in the dtype given. A wrong count or shape is a
                `ValueError`, and no env steps. Bounds are not checked.

        Returns:
            obs: [N, ...] in the space's dtypes, nested as the space is. Leaves of no fixed size are tuples.
            rewards: float64 [N]. Vector rewards are [N, R], in the dtype of `reward_space` if that is a
                floating-point one. Under Gymnasium 0.29 they are always float64.
            terminated, truncated: bool [N].
            infos: An array [N] for each key, and a bool mask under "_key".
        """
        if self._state is not _IDLE or self.closed:
            self._require_idle("step")
        result = self._stepper.step(actions)
        self.observations = result[0]
        return result

    def reset_async(
        self, seed: Any = None, options: ResetOptions = None, *, keep_options: bool = False
    ) -> None:
        """Start a reset, whose result comes from `reset_wait`.

        Args:
            seed, options, keep_options: As for `reset`.
        """
        self._require_idle("reset_async")
        self._pending, self._state = self._start_reset(seed, options, keep_options), AsyncState.WAITING_RESET

    def reset_wait(
        self, timeout: float | None = None, seed: Any = None, options: Any = None
    ) -> tuple[Any, dict[str, Any]]:
        """Wait for `reset_async`, and return what `reset` does.

        Args:
            timeout: Seconds to wait; None for no limit. After an `EnvTimeoutError` the workers go on, and the
                next call waits for them and drops their result.
            seed, options: Ignored. The wrappers of Gymnasium 0.29 pass them here too.
        """
        self.observations, *_, infos = self._stepper.finish(*self._take(AsyncState.WAITING_RESET, timeout))
        return self.observations, infos

    def step_async(self, actions: Any) -> None:
        """Start a step, whose result comes from `step_wait`.

        Args:
            actions: As for `step`. They are copied before this returns.
        """
        self._require_idle("step_async")
        self._pending, self._state = self._stepper.start_step(actions), AsyncState.WAITING_STEP

    def step_wait(self, timeout: float | None = None) -> Result:
        """Wait for `step_async`, and return what `step` does.

        Args:
            timeout: Seconds to wait; None for no limit. After an `EnvTimeoutError` the workers go on, and the
                next call waits for them and drops their result.
        """
        result = self._stepper.finish(*self._take(AsyncState.WAITING_STEP, timeout))
        self.observations = result[0]
        return result

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """A tuple with each env's attribute, or with what that returns if it is callable.

        The outermost wrapper that has the name answers. If it raises, the envs live on.

        Args:
            name: The attribute's name. "reset", "step" and "close" are a `ValueError`.
            *args, **kwargs: The arguments of a method, the same for each env. They must be picklable.
        """
        self._require_idle("call")
        return tuple(self._stepper.calls.finish_apply(self._start_call(name, args, kwargs)))

    def call_async(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        """Start a call, whose results come from `call_wait`.

        Args:
            name, *args, **kwargs: As for `call`.
        """
        self._require_idle("call_async")
        self._pending, self._state = self._start_call(name, args, kwargs), AsyncState.WAITING_CALL

    def call_wait(self, timeout: float | None = None) -> tuple[Any, ...]:
        """Wait for `call_async`, and return what `call` does.

        Args:
            timeout: Seconds to wait; None for no limit. After an `EnvTimeoutError` the workers go on, and the
                next call waits for them and drops their result.
        """
        ticket, seconds = self._take(AsyncState.WAITING_CALL, timeout)
        return tuple(self._stepper.calls.finish_apply(ticket, timeout=seconds))

    def get_attr(self, name: str) -> tuple[Any, ...]:
        """A tuple with a copy of each env's attribute.

        Args:
            name: The attribute's name. As in Gymnasium, a method is called, with no arguments.
        """
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        """Set an attribute of each env, on the layer that the installed Gymnasium would choose.

        A restarted env gets it again.

        Args:
            name: The attribute's name.
            values: A list or tuple must have a value for each env. Anything else is copied whole to every
                env.
        """
        self._require_idle("set_attr")
        if not isinstance(values, list | tuple):
            values = [values] * self.num_envs
        if len(values) != self.num_envs:
            raise ValueError(f"set_attr got {len(values)} values for {self.num_envs} envs; pass one for each")
        self._stepper.calls.apply(set_attribute, [(name, value) for value in values], key=name)

    def render(self) -> tuple[Any, ...]:
        """A tuple with what each env's `render` returns."""
        return self.call("render")

    @property
    def processes(self) -> list[Any]:
        """A handle like `multiprocessing.Process` for each worker."""
        return self._stepper.processes

    def close(self, **kwargs: Any) -> None:
        """Close the envs, each within `close_timeout`, and end the workers.

        It can be repeated, and arrays that were returned stay valid.

        Args:
            **kwargs: `timeout` and `terminate`, as for `close_extras`.
        """
        VectorEnv.close(self, **kwargs)

    def close_extras(self, timeout: float | None = None, terminate: bool = False) -> None:
        """End the workers. `close` calls this. A pending result is dropped, with a warning.

        Args:
            timeout: Seconds, in all, for a pending call and the envs' own `close`. With None, each env gets
                the option `close_timeout`.
            terminate: Kill the workers at once.
        """
        seconds = None if timeout is None else check_seconds("timeout", timeout, zero=True)
        if self._state is not _IDLE:
            warnings.warn(
                f"closing while a {self._state.value} is pending; its result is dropped", stacklevel=4
            )
        self._stepper.close(0 if terminate else seconds)
        self._state, self._pending, self.observations = _IDLE, None, None

    def __del__(self) -> None:
        """Does nothing, where older base classes would close. The stepper closes itself when collected."""

    def __getstate__(self) -> dict[str, Any]:
        """The stepper comes first, so that `pickle` raises its error and not one about a lambda."""
        return {"_stepper": self._stepper} | vars(self)

    def _require_open(self) -> None:
        if self.closed:
            raise ClosedEnvironmentError(f"this {type(self).__name__} is closed")

    def _require_idle(self, method: str) -> None:
        self._require_open()
        if self._state is not _IDLE:
            pending = self._state.value
            raise AlreadyPendingCallError(f"{method} must wait: call {pending}_wait first", pending)

    def _take(self, expected: AsyncState, timeout: float | None) -> tuple[Any, float]:
        self._require_open()
        if self._state is not expected:
            name = expected.value
            raise NoAsyncCallError(f"{name}_wait has nothing to wait for: call {name}_async first", name)
        seconds = check_seconds("timeout", timeout, zero=True)
        ticket, self._pending, self._state = self._pending, None, _IDLE
        return ticket, seconds

    def _require_between_steps(self, method: str) -> None:
        self._require_idle(method)

    def _own_state(self) -> dict[str, Any]:
        return {"observations": self.observations}

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._require_idle("load_state_dict")
        load_envs()
        self.observations = own.get("observations")

    def _start_reset(self, seed: Any, options: Any, keep_options: bool) -> Any:
        if isinstance(seed, np.integer):
            raise TypeError(f"seed must be a Python int, or a list of them; pass int({seed!r})")
        stepper, mask = self._stepper, None
        if isinstance(options, list | tuple):
            if not (options and all(isinstance(each, Mapping | None) for each in options)):
                options = [options] * self.num_envs  # It is one value, which the env reads in its own way.
            elif any(each and "reset_mask" in each for each in options):
                raise ValueError('"reset_mask" goes in a single dict of options, not in those of each env')
        elif options is not None and "reset_mask" in options:
            options = dict(options)
            mask = _checked_mask(options.pop("reset_mask"), self.num_envs)
        if keep_options:
            stepper.check_reset(seed, options, None)
            stepper.calls.keep_options(options, None if mask is None else stepper.select(mask.nonzero()[0]))
        return stepper.start_reset(seed, options, mask)

    def _start_call(self, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("reset", "step", "close", "_setattr", "_check_spaces"):
            raise ValueError(f"{name!r} cannot go through call(); use the vector env's own method")
        return self._stepper.calls.start_apply(access.call_or_get, [(name, args, kwargs)] * self.num_envs)


def _batched_action_space(singles: list[Space[Any]]) -> Space[Any]:
    distinct = {id(space): space for space in singles}.values()
    if all(same_space(singles[0], space) for space in distinct):
        return utils.batch_space(singles[0], len(singles))
    try:
        return utils.batch_differing_spaces(singles)
    except (AssertionError, TypeError, ValueError) as error:
        raise ShmvecError(f"the envs' action spaces may differ only in their bounds: {error}") from None


def _check_observation_mode(mode: Any) -> None:
    if isinstance(mode, tuple) and len(mode) == 2:
        if not all(isinstance(space, Space) for space in mode):
            raise TypeError(f"observation_mode must pair the batched space with the single one, not {mode!r}")
    elif mode not in ("same", "different"):
        raise ValueError(f'observation_mode must be "same", "different" or a pair of spaces, not {mode!r}')
    elif LEGACY and mode == "different":
        raise ValueError(
            'observation_mode="different" needs Gymnasium 1.0 or later; pass the pair '
            "(batched space, single space) instead"
        )


def _checked_mask(mask: Any, num_envs: int) -> Array:
    if not isinstance(mask, np.ndarray):
        raise TypeError(f'options["reset_mask"] must be a numpy array, not a {type(mask).__name__}')
    if mask.shape != (num_envs,):
        raise ValueError(f'options["reset_mask"] has shape {mask.shape}, but must have {(num_envs,)}')
    if mask.dtype != bool:
        raise TypeError(f'options["reset_mask"] must have dtype bool, not {mask.dtype}')
    if not mask.any():
        raise ValueError('options["reset_mask"] is all False; it must choose at least one env')
    return mask
