"""The drop-in for the Driver of embodied, which DreamerV3 trains with."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array
from shmvec.envs.block import DISABLED
from shmvec.envs.embodied import IRREGULAR, LOG, Irregular, Spec, as_embodied, spaces_of, specs_of
from shmvec.errors import ShmvecError, UsageError
from shmvec.stepping.owner import StepperOwner
from shmvec.stepping.results import Tables
from shmvec.vector.wrapping import wrapping_stepper
from shmvec.workers.options import PoolOptions
from shmvec.workers.supervisor import Supervision

Policy = Callable[..., tuple[Any, Mapping[str, Any], Mapping[str, Any]]]
Columns = dict[str, Any]

_ABSENT = object()  # In the column of a log that only some envs gave.


class Driver(StepperOwner):
    """Runs a policy in envs, and passes each transition to callbacks. It takes the place of
    `embodied.Driver`.

    An embodied env has `obs_space`, `act_space` and `step(action) -> obs`, where the action key "reset"
    begins an episode. Gymnasium envs work too, under the keys of their Dict spaces, or else "observation" and
    "action". No seeds are passed, so seed each env in its factory.

    An embodied env's spaces are dicts of `elements.Space`, or of anything with a `shape` and a `dtype`. The
    env may pop "reset". `obs_space` must have "reward", "is_first", "is_last" and "is_terminal". Each of its
    keys must come at every step, in its space's shape, and takes that dtype. The exception is a scalar under
    "log/", which like any "log/" key outside `obs_space` has the dtype of its values, and may come and go.
    Any other key reaches the policy, and in each step all envs must give it or none.

    For a Gymnasium env, nested keys are joined by "/", and a Tuple gives "observation/0", "action/0" and so
    on. "is_terminal" is `terminated`, rewards are float32, and Discrete values are int32. Info keys under
    "log/" become logs, and the others are dropped.

    An env that was restarted gives "is_first", with no "is_last" before it.

    Args:
        make_env_fns: A function for each env, which builds it in a worker.
        parallel: False steps the envs in the caller's process, with the same results. It overrides
            `num_workers`.
        options: A dict of `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.
        **kwargs: Passed to the policy and to every callback.

    Attributes:
        length: The number of envs.
        carry: The policy's state.
        acts: The actions for the next step, a dict of arrays [length, ...].
        callbacks: The list that `on_step` appends to.
        parallel, kwargs: What was passed in.
    """

    def __init__(
        self,
        make_env_fns: Iterable[Callable[[], Any]],
        parallel: bool = True,
        *,
        options: PoolOptions | None = None,
        **kwargs: Any,
    ) -> None:
        self.parallel, self.kwargs = parallel, kwargs
        attached = isinstance(make_env_fns, Supervision)
        if attached and not parallel:
            raise UsageError("parallel cannot be False when attaching, since the envs are the server's")
        self._stepper = stepper = wrapping_stepper(
            make_env_fns,
            as_embodied,
            dict(options or {}) | ({} if parallel else {"num_workers": 0}),
            autoreset_mode=DISABLED,
            read_infos=_other_keys,
            equal_spaces=(),
        )
        self.length = stepper.num_envs
        try:
            self._spaces = stepper.calls.apply(specs_of if attached else spaces_of, [()], stepper.select(0))[
                0
            ]
        except BaseException:
            stepper.close()
            raise
        self._declared = {
            leaf.path[0]: leaf for leaf in stepper.action_tree.leaves if leaf.path[0] != IRREGULAR
        }
        self._ring_logs = [leaf.path[0] for leaf in stepper.obs_tree.leaves if leaf.path[0].startswith(LOG)]
        self._unsized = [leaf.path[0] for leaf in stepper.obs_tree.leaves if leaf.dtype is None]
        self.callbacks: list[Callable[..., object]] = []
        self.reset()

    @functools.cached_property
    def obs_space(self) -> dict[str, Any]:
        """The observation spaces of env 0, by key.

        For a Gymnasium env they are `elements.Space` objects, or named tuples of `dtype`, `shape`, `low` and
        `high` where elements is not installed.
        """
        return _as_elements(self._spaces[0])

    @functools.cached_property
    def act_space(self) -> dict[str, Any]:
        """The action spaces of env 0, by key, in the same form as `obs_space`."""
        return _as_elements(self._spaces[1])

    def reset(self, init_policy: Callable[[int], Any] | None = None) -> None:
        """Make the next step begin an episode in every env. Callbacks that are still due are dropped.

        Args:
            init_policy: `init_policy(length)` gives the new carry. Without it the carry is None.
        """
        self._begin_episodes()
        self.carry = None if init_policy is None else init_policy(self.length)

    def on_step(self, callback: Callable[..., object]) -> None:
        """Add a callback, which runs after each step for each env in order.

        Args:
            callback: `callback(transition, env_index, **kwargs)`. The transition is a dict of that env's
                observation, action (without "reset"), policy outputs and logs. It is safe to keep; its arrays
                are views that keep their step's batch in memory.
        """
        self.callbacks.append(callback)

    def __call__(self, policy: Policy, steps: float = 0, episodes: float = 0) -> None:
        """Step the envs until both counts are reached. The counts start from zero at each call.

        Episodes and the carry go on from the last call. If the policy raises, the next call gives it the same
        observation again. If a callback raises, the next call first runs the remaining ones. An interrupt
        while the envs step begins new episodes.

        An interrupt in the policy or a callback counts as its exception, as does a wrong result of the
        policy. The callback that raised is not repeated.

        Envs get exactly the action keys that the policy returns, in its dtypes, and "reset", which is true
        after "is_last" whatever the policy says. Keys beyond `act_space` are pickled at each step, as is the
        list of those left out, so the fastest policy returns those of `act_space`.

        Args:
            policy: `policy(carry, obs, **kwargs)` returns `carry, actions, outputs`. `obs` and `actions` are
                dicts of arrays [length, ...], and `obs` lacks the keys under "log/". `outputs` is a dict of
                such arrays, or of nests of them, and shares no key with `actions`. Actions are zeroed where
                "is_last" is true.
            steps: Transitions, summed over all envs.
            episodes: Episodes that end.
        """
        self._run_callbacks()
        while steps > 0 or episodes > 0:
            episodes -= self._step(policy)
            steps -= self.length

    def _begin_episodes(self) -> None:
        spaces = self._spaces[1].items()
        self.acts: Columns = {key: np.zeros((self.length, *x.shape), x.dtype) for key, x in spaces}
        self.acts["reset"] = np.ones(self.length, bool)
        #: Observations and logs that the policy has yet to act on. Kept after an error, so none is lost.
        self._pending_obs: tuple[Columns, Columns] | None = None
        #: Callbacks not yet run for the last step, as ((env, transition), callback).
        self._pending_calls: Iterable[Any] = ()

    def _step(self, policy: Policy) -> int:
        """Returns how many episodes ended."""
        try:
            obs, logs = self._pending_obs = self._pending_obs or self._observe()
        except BaseException:
            self._begin_episodes()  # The envs may have stepped unseen, and an episode must have no gap.
            raise
        last = obs["is_last"].astype(bool)
        carry, actions, outputs = policy(self.carry, dict(obs), **self.kwargs)
        if both := [key for key in outputs if key in actions]:
            raise KeyClash(f"the policy returned {both} as both action and output; rename the output")
        # Copies, since the policy may write its next result into the same arrays.
        actions = {key: self._own_action(key, value) for key, value in actions.items() if key != "reset"}
        outputs = {key: self._own_rows(key, value) for key, value in outputs.items() if self.callbacks}
        if ended := int(np.count_nonzero(last)):
            for column in actions.values():
                column[last] = np.zeros((), column.dtype)
        calls: Iterable[Any] = ()
        if self.callbacks:
            some_absent = any(type(column) is list for column in logs.values())
            transitions = _transitions(obs | actions | outputs | logs, self.length, some_absent)
            calls = itertools.product(enumerate(transitions), self.callbacks)
        actions["reset"] = last
        # No signal handler runs between these stores, so either the policy or the callbacks are still due.
        self.carry, self.acts, self._pending_obs, self._pending_calls = carry, actions, None, calls
        self._run_callbacks()
        return ended

    def _observe(self) -> tuple[Columns, Columns]:
        """Step the envs. Returns what the policy sees, and the logs."""
        obs, *_, others = self._stepper.step(self._outgoing())
        for key in self._unsized:
            obs[key] = _stack(obs[key])
        logs = {key: obs.pop(key) for key in self._ring_logs}
        for key in {key: None for other in others for key in other}:
            values = [other.get(key, _ABSENT) for other in others]
            if key.startswith(LOG):
                logs[key] = _stack(values)
            elif absent := [env for env, value in enumerate(values) if value is _ABSENT]:
                raise ShmvecError(
                    f"env {absent[0]}: the observation lacks {key!r}, which other envs gave; "
                    f"only keys that start with {LOG!r} may come and go"
                )
            else:
                obs[key] = _stack(values)
        return obs, logs

    def _outgoing(self) -> Columns:
        acts, declared = self.acts, self._declared
        if acts.keys() == declared.keys():
            return acts | {IRREGULAR: None}
        added, left_out = [key for key in acts if key not in declared], [*declared.keys() - acts.keys()]
        fillers = {key: np.zeros((self.length, *declared[key].shape)) for key in left_out}
        each = [
            Irregular({key: acts[key][env].copy() for key in added}, left_out) for env in range(self.length)
        ]
        return acts | fillers | {IRREGULAR: each}

    def _own_action(self, key: str, value: Any) -> Array:
        column, leaf = as_array(value).copy(), self._declared.get(key)
        expected = (self.length, *(leaf.shape if leaf and leaf.dtype is not None else column.shape[1:]))
        if column.shape != expected:
            raise ValueError(
                f"the policy's action {key!r} has shape {column.shape}, but must have {expected}"
            )
        return column

    def _own_rows(self, key: str, value: Any) -> Any:
        """An output, which may be a nest of arrays [N, ...], as a sequence with an entry for each env."""
        envs = range(self.length)
        if isinstance(value, Mapping):
            parts = {name: self._own_rows(f"{key}/{name}", part) for name, part in value.items()}
            return [{name: rows[env] for name, rows in parts.items()} for env in envs]
        if isinstance(value, list | tuple) and not any(map(np.isscalar, value)):
            members = [self._own_rows(f"{key}/{index}", part) for index, part in enumerate(value)]
            build = getattr(value, "_make", type(value))
            return [build(rows[env] for rows in members) for env in envs]
        column = as_array(value).copy()
        if column.shape[:1] != (self.length,):
            raise ValueError(
                f"the policy's output {key!r} has shape {column.shape}, but needs a row for each of "
                f"{self.length} envs"
            )
        return column

    def _run_callbacks(self) -> None:
        kwargs = self.kwargs
        for (env, transition), callback in self._pending_calls:
            callback(transition, env, **kwargs)
        self._pending_calls = ()


class KeyClash(ValueError, AssertionError):
    """embodied's Driver asserts here."""


def _transitions(columns: Columns, length: int, some_absent: bool) -> list[Columns]:
    # Not strict: running an array's iterator to its end costs an exception.
    rows = [dict(zip(columns, row)) for row in itertools.islice(zip(*columns.values()), length)]  # noqa: B905
    return [{key: x for key, x in row.items() if x is not _ABSENT} for row in rows] if some_absent else rows


def _other_keys(tables: Tables, rows: Rows, terminated: Array, truncated: Array) -> list[dict[str, Any]]:
    infos = tables.info.values(rows)
    if 1 in truncated.tobytes():  # Only a restart truncates here, and `is_first` reports it.
        for env in truncated.nonzero()[0]:
            del infos[env]["restarted"]
    return infos


def _stack(values: Sequence[Any]) -> Any:
    """An array [N, ...]; or a list, if the values are ragged or some are absent."""
    if not any(value is _ABSENT for value in values):
        try:
            return np.array(values)
        except ValueError:
            pass
    return [_as_row(value) for value in values]


def _as_row(value: Any) -> Any:
    try:
        return np.asarray(value)[()]
    except ValueError:  # It is ragged in itself, as a graph is.
        return value


def _as_elements(spaces: dict[str, Any]) -> dict[str, Any]:
    """The spaces of a Gymnasium env or of a server stay plain records where `elements` is not installed."""
    if not any(isinstance(space, Spec) for space in spaces.values()):
        return spaces
    try:
        from elements import Space
    except ImportError:
        return spaces
    return {key: Space(*spec) for key, spec in spaces.items()}
