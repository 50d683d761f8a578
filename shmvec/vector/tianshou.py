"""The drop-in for Tianshou's SubprocVectorEnv and ShmemVectorEnv."""

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
from gymnasium import spaces

from shmvec.buffers.columns import object_array
from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array, Tree, shape_of
from shmvec.envs import tianshou as in_worker
from shmvec.envs.tianshou import OBS, REWARD, SEED, TianshouEnv
from shmvec.errors import UsageError
from shmvec.stepping.first_ready import FirstReady
from shmvec.stepping.owner import StepperOwner
from shmvec.stepping.pool import EnvIds
from shmvec.stepping.results import Result, Tables
from shmvec.stepping.selection import Selection
from shmvec.stepping.stepper import Stepper
from shmvec.workers.factories import Factory, check_factories
from shmvec.workers.gate import exclusive
from shmvec.workers.options import Options, PoolOptions, check_integer, check_seconds
from shmvec.workers.supervisor import Supervisor

try:
    from tianshou.env import BaseVectorEnv
except ModuleNotFoundError as error:
    error.add_note("TianshouVecEnv needs Tianshou: pip install tianshou")
    raise

Step = tuple[Array, Array, Array, Array, Array]


class TianshouVecEnv(StepperOwner, BaseVectorEnv):
    """A Tianshou `BaseVectorEnv` that takes the place of `SubprocVectorEnv` and `ShmemVectorEnv`.

    Observations, rewards and infos keep the types and shapes that each env gave them, whatever its spaces
    say. No env is reset automatically. Wherever ids are given, they are an env's index or several, or None
    for all; a repeated or unknown one is a `UsageError`. Everything that it returns is the caller's to keep
    and to change.

    Args:
        env_fns: A function for each of the N envs, which builds a Gymnasium env or Tianshou's `PettingZooEnv`
            in a worker.
        wait_num: `step` returns once this many envs are ready, from 1 to N; by default all. Below N it is
            asynchronous, for `AsyncCollector`.
        timeout: Seconds after which `step` returns fewer than `wait_num`, but at least one. It makes `step`
            asynchronous too.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`. If `step` is asynchronous, the default is a worker for each
            env, so that no env waits for another.

    Attributes:
        env_num: N.
        is_async: Whether `step` is asynchronous.
        action_space, observation_space, metadata, spec, reward_range: A list with a copy of each env's.
    """

    def __init__(
        self,
        env_fns: Iterable[Callable[[], Any]],
        wait_num: int | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolOptions],
    ) -> None:
        # The constructor of the base class would start workers of its own.
        envs = check_factories(env_fns)
        self.env_num = len(envs)
        self.wait_num = check_integer("wait_num", wait_num or self.env_num, 1, self.env_num)
        check_seconds("timeout", timeout)
        self.timeout = timeout
        self.is_async = self.wait_num < self.env_num or timeout is not None
        if self.is_async and options.get("num_workers") is None:
            options["num_workers"] = self.env_num
        self._stepper = stepper = _start(envs, options)
        self._gate = stepper.gate
        try:
            self._ready = FirstReady(stepper, self.wait_num if timeout is None else 1)
            #: That of the latest rewards. A restart is reported with zeros of it.
            (self._reward_shape,) = self._apply(in_worker.reward_shape, (), 0)
        except BaseException:
            stepper.close()
            raise

    @property
    def is_closed(self) -> bool:  # type: ignore[override]
        """Whether the envs have been closed."""
        return self._stepper.closed

    @property
    def waiting_id(self) -> list[int]:  # type: ignore[override]
        """The ids, ascending, of the envs that were given an action and have not been returned since."""
        return [] if self.is_closed else self._pending()

    @property
    def ready_id(self) -> list[int]:  # type: ignore[override]
        """The ids, ascending, of the envs that can be given an action."""
        return sorted(set(range(self.env_num)).difference(self.waiting_id))

    @exclusive
    def reset(self, /, env_id: EnvIds = None, **kwargs: Any) -> tuple[Array, Array]:
        """Reset envs and wait for them. One that is stepping finishes its step, whose result is dropped.

        Args:
            env_id: The n envs to reset.
            **kwargs: For each env's `reset`. All get the same, so `seed=s` gives each of them s.

        Returns:
            Observations and infos, as from `step`. The infos have no "env_id".
        """
        selection = self._select(env_id)
        seed = kwargs.get("seed")
        seeds = None if seed is None else [seed] * len(self._ids(selection))
        obs, *_, infos = self._reset(seeds, kwargs or None, selection)
        return _observations(obs, infos), object_array(infos)

    @exclusive
    def step(self, action: Any, id: EnvIds = None) -> Step:
        """Step envs. If that is asynchronous, it returns all envs that are ready, whenever they were sent.

        Args:
            action: An array, list or tensor with an entry for each env of `id`, which for an array space must
                have that space's shape. If `step` is asynchronous, None sends nothing and only fetches.
            id: The envs to step. Giving an action to one that is still stepping is a `UsageError`.

        Returns:
            obs: [n, ...]; an object array [n] if they are dicts or differ in shape.
            rewards: [n], or [n, ...] if each is a vector.
            terminated, truncated: bool [n].
            infos: An object array of n dicts, each with the "env_id" of its row. If nothing is stepping and
                nothing is sent, all five are empty.
        """
        if self.is_async:
            return self._step_async(action, id)
        if action is None:
            raise UsageError("action is None; step can fetch without actions only with wait_num or timeout")
        selection = self._select(id)
        result, env_ids = self._stepper.step(self._as_batch(action), selection), self._ids(selection)
        return self._translate(result, id if isinstance(id, np.ndarray) and id.ndim else env_ids.tolist())

    @exclusive
    def seed(self, seed: int | Sequence[int | None] | None = None) -> list[Any]:
        """Seed each env's action space, and call the env's `seed`, or its `reset(seed=)` if it has none.

        Args:
            seed: An integer gives env i `seed + i`, and a list has an entry for each env.

        Returns:
            A list of what each env's `seed` returned; None for an env that has none.
        """
        return [info[SEED] for info in self._reset(seed, SEED, None)[-1]]

    def get_env_attr(self, key: str, id: EnvIds = None) -> list[Any]:
        """A list with a copy of each env's attribute, from the outermost wrapper that has it, or else None.

        Args:
            key: The attribute's name.
            id: The envs to ask. One that is stepping answers after its step.
        """
        return self._apply(in_worker.get_or_none, (key,), id)

    def set_env_attr(self, key: str, value: Any, id: EnvIds = None) -> None:
        """Set an attribute on each `env.unwrapped`. A restarted env gets it again.

        Args:
            key: The attribute's name.
            value: Each env gets its own copy.
            id: The envs to set it on.
        """
        self._apply(in_worker.set_on_unwrapped, (key, value), id, key=key)

    def render(self, **kwargs: Any) -> list[Any]:
        """A list of what each env's `render` returns.

        Args:
            **kwargs: For each env's `render`.
        """
        return self._apply(in_worker.render, (kwargs,), None)

    def _step_async(self, action: Any, env_ids: EnvIds) -> Step:
        ready = self._ready
        if action is not None and (len(action) or not _is_empty(env_ids)):
            ready.send(self._as_batch(action), env_ids)
        wanted, timeout = min(self.wait_num, len(ready.pending())), check_seconds("timeout", self.timeout)
        while not (ready.wait(wanted, timeout) or ready.wait(1, 0)):
            pass
        batch = ready.take(self.env_num)
        return self._translate(batch[:5], batch.env_ids.tolist())

    def _reset(self, seed: Any, options: Any, selection: Selection | None) -> Result:
        self._ready.discard(seed, options, selection)
        return self._stepper.reset(seed, options, selection)

    def _translate(self, result: Result, env_ids: Iterable[Any]) -> Step:
        obs, rewards, terminated, truncated, infos = result
        for info, env in zip(infos, env_ids, strict=True):
            info["env_id"] = env
        return (
            _observations(obs, infos),
            self._rewards(rewards, infos),
            terminated,
            truncated,
            object_array(infos),
        )

    def _rewards(self, floats: Array, infos: list[dict[Any, Any]]) -> Array:
        if not (self._reward_shape or any([REWARD in info for info in infos])):  # noqa: C419
            return floats
        each = [
            None if info.get("restarted") is True else info.pop(REWARD, reward)
            for reward, info in zip(floats, infos, strict=True)
        ]
        self._reward_shape = next((np.shape(x) for x in each if x is not None), self._reward_shape)
        return np.array([np.zeros(self._reward_shape) if x is None else x for x in each])

    def _as_batch(self, action: Any) -> Any:
        """Actions that are no arrays go to their envs as they are, such as the rows of Tianshou's `Batch`."""
        is_array = self._stepper.action_tree.leaves[0].dtype is not None
        return action if is_array else [action[row] for row in range(len(action))]

    def _apply(
        self, function: Callable[..., Any], args: Any, env_ids: EnvIds, key: Hashable = None
    ) -> list[Any]:
        if _is_empty(env_ids):
            return []
        selection = self._select(env_ids)
        return self._stepper.calls.apply(function, [args] * len(self._ids(selection)), selection, key=key)

    def _select(self, env_ids: EnvIds) -> Selection | None:
        """The collectors always give ids, and a step of all envs is faster without."""
        selection = self._stepper.select(env_ids)
        return None if self._ids(selection).tobytes() == self._ids(None).tobytes() else selection

    def _ids(self, selection: Selection | None) -> Array:
        return (selection or self._stepper.selector.everything).env_ids

    @exclusive
    def _pending(self) -> list[int]:
        return self._ready.pending().tolist()  # type: ignore[no-any-return]


def _start(envs: list[Factory], options: Mapping[str, Any]) -> Stepper:
    supervisor = Supervisor([functools.partial(in_worker.build, fn) for fn in envs], Options.parse(options))
    try:
        _replace_unlike(supervisor, "action_space", spaces.Space())
        leave_ring = _replace_unlike(supervisor, "observation_space", spaces.Dict())
        stepper = Stepper(
            supervisor, options, autoreset_mode="Disabled", read_infos=_read_infos, equal_spaces=()
        )
        if leave_ring:
            stepper.calls.apply(TianshouEnv.leave_ring, [()] * len(envs), key=TianshouEnv.leave_ring)
    except BaseException:
        supervisor.close()
        raise
    return stepper


def _replace_unlike(supervisor: Supervisor, name: str, stand_in: spaces.Space[Any]) -> bool:
    """Tianshou's envs may differ in shapes. Then their values cannot share an array, and go one by one."""
    first, *others = (Tree(shape, name) for shape in {shape_of(getattr(x, name)) for x in supervisor.specs})
    if unlike := not all(map(first.matches, others)):
        supervisor.specs = [spec._replace(**{name: stand_in}) for spec in supervisor.specs]  # type: ignore[arg-type]
    return unlike


def _read_infos(tables: Tables, rows: Rows, terminated: Array, truncated: Array) -> list[dict[Any, Any]]:
    return tables.info.values(rows)


def _observations(arrays: Any, infos: list[dict[Any, Any]]) -> Array:
    """Take the observations out of the infos that have one, and stack them as Tianshou does."""
    if type(arrays) is np.ndarray and not any([OBS in info for info in infos]):  # noqa: C419
        return arrays
    each = [
        in_worker.put_arrays(info.pop(OBS), arrays, row) if OBS in info else arrays[row]
        for row, info in enumerate(infos)
    ]
    if each and isinstance(each[0], tuple):
        raise TypeError("Tianshou takes no tuples as observations; make them arrays or dicts with a wrapper")
    try:
        return np.stack(each)
    except ValueError:
        return object_array(each)


def _is_empty(env_ids: EnvIds) -> bool:
    return env_ids is not None and not np.size(env_ids)
