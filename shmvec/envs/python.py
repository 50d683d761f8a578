"""The block of ordinary Python envs."""

import contextlib
import copy
import functools
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from shmvec.buffers.rewards import NO_REWARD
from shmvec.envs import accelerate as acceleration
from shmvec.envs import saved, snapshots
from shmvec.envs.accelerate.known import Watch
from shmvec.envs.adapters import SeedIgnored, Step, adapt, bad_step
from shmvec.envs.block import (
    NEXT_STEP,
    SAME_STEP,
    AcceleratedSpec,
    BlockBuffers,
    Endings,
    EnvsFailed,
    EnvSpec,
    NoOptions,
    SlotView,
    as_reward,
    for_each_env,
)
from shmvec.envs.rewards import reward_metadata
from shmvec.errors import MismatchError, ShmvecError


class _Restart(Step):
    """The step that reports a restart. Its env is freshly reset, so SameStep need not do that again."""


class _Due(functools.partial[Step]):
    """What an env's next step does in place of stepping: `PythonBlock._run_due`, with its row and report."""


class Closed:
    """Stands in for an env that was closed and could not be rebuilt."""

    def step(self, *_: Any, **__: Any) -> Any:
        raise ShmvecError("this env was closed after an error, and could not be built again")

    reset = step

    def close(self) -> None:
        """It has been closed already."""


class PythonBlock:
    """Steps its envs one after another. See `Block` for the contract."""

    def __init__(
        self, factories: Sequence[Callable[[], Any]], before: Callable[[int], None] = lambda row: None
    ) -> None:
        """`before(row)` is called ahead of each env's first construction."""
        self.envs: list[Any] = []
        self.specs: list[EnvSpec] = []
        self.last_seeds: dict[int, int] = {}  #: By row.
        self._factories, self.is_accelerated = factories, False
        built: dict[int, Any] = {}
        try:
            for row, factory in enumerate(factories):
                before(row)
                env = adapt(factory())
                if id(core := getattr(env, "unwrapped", env)) in built:
                    raise MismatchError(
                        "two factories returned one and the same env; make each build its own"
                    )
                built[id(core)] = core
                self.envs.append(env)
                metadata = dict(getattr(env, "metadata", None) or {}) | reward_metadata(env)
                mode = getattr(env, "render_mode", None)
                self.specs.append(EnvSpec(env.observation_space, env.action_space, metadata, mode))
        except BaseException as error:
            with contextlib.suppress(EnvsFailed):
                self.close(lambda row: None)
            raise EnvsFailed({len(self.specs): error}) from None
        self._watch: Watch | None = None
        self._steps: list[Callable[[Any], Step]] = []
        # What each env returned last.
        self._observations: list[Any] = [None] * len(self.envs)
        self._rewards, self._infos = self._observations.copy(), self._observations.copy()
        self._no_infos: list[Any] = [{}] * len(self.envs)

    def accelerate(self) -> None:
        """Give known layers their fast methods, now and in any env that is rebuilt. `specs` name them."""
        self.is_accelerated = True
        for row, names in enumerate(self._accelerate()):
            self.specs[row] = spec = AcceleratedSpec(*self.specs[row])
            spec.accelerated = names

    def attach(self, buffers: BlockBuffers) -> None:
        self._buffers = buffers
        self.kept_options: dict[int, Any] = {}  #: By row.
        self._has_infos = True  # Whether the table may hold any.
        # What a step does to each env. A reset that is due takes the place of the env's own method,
        # so the loop has nothing to test.
        self._steps = [env.step for env in self.envs]

    def reset(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], out: SlotView) -> None:
        if self._watch is not None and self._watch.changed():
            self._accelerate()

        def reset_one(row: int, seed: Any, option: Any) -> Step:
            given = {} if isinstance(option, NoOptions) else {"options": copy.deepcopy(option)}
            return self._reset(row, seed=seed, **given)

        def reset_or_rebuild(arguments: tuple[int, Any, Any]) -> Step:
            while True:
                try:
                    return reset_one(*arguments)
                except Exception as error:
                    if self._buffers.on_errors is None:
                        raise
                    self._buffers.on_errors({arguments[0]: error}, "reset")

        results = for_each_env(reset_or_rebuild, rows, [*zip(rows, seeds, options, strict=True)])
        for row, result in zip(rows, results, strict=True):
            self._observations[row], self._rewards[row], _, _, self._infos[row] = result
        self._store(rows, {}, out)

    def step(self, rows: Sequence[int], actions: list[Any], out: SlotView) -> None:
        if self._watch is not None and self._watch.changed():
            self._accelerate()
        steps, running, tree = self._steps, self._buffers.running, self._buffers.actions
        observations, rewards, infos = self._observations, self._rewards, self._infos
        endings: Endings = {}
        errors = {}
        # Not strict: running an array's iterator to its end costs an exception.
        for row, action in zip(rows, actions[0] if tree.is_leaf else tree.unstack(actions)):  # noqa: B905
            running[0] = row
            try:
                result = steps[row](action)
                try:
                    observations[row], rewards[row], terminated, truncated, infos[row] = result
                except (TypeError, ValueError):
                    raise bad_step(result) from None
                if terminated or truncated:
                    endings[row] = bool(terminated), bool(truncated)
                    observations[row], rewards[row], infos[row] = self._end_episode(row, result)
            except Exception as error:
                errors[row] = error
        if errors:
            if self._buffers.on_errors is None:
                raise EnvsFailed(errors)
            self._buffers.on_errors(errors, "step")
            for row in errors:  # Its step is now the report of a restart.
                endings[row] = False, True
                observations[row], rewards[row], infos[row] = self._end_episode(row, steps[row](None))
        self._store(rows, endings, out)

    def repeat(self, rows: Sequence[int], out: SlotView) -> None:
        for row in rows:
            self._rewards[row], self._infos[row] = NO_REWARD, {}
        self._store(rows, {}, out)

    def restore(self, seeds: Sequence[int]) -> None:
        for row, seed in enumerate(seeds):
            try:
                self.restore_one(row, seed)
            except Exception as error:
                raise EnvsFailed({row: error}) from None

    def restore_one(self, row: int, seed: int) -> None:
        options = copy.deepcopy(self.kept_options.get(row))
        with warnings.catch_warnings(action="ignore", category=SeedIgnored):  # The user gave no seed.
            obs, *_, info = self._reset(row, seed=seed, options=options)
        self._observations[row] = obs
        self._steps[row] = _Due(self._run_due, row, (obs, {**(info or {}), "restarted": True}))

    def rebuild(self, row: int) -> Any:
        """Put a new env from its factory in the place of one that has been closed, and return it."""
        self.envs[row] = Closed()
        self.envs[row] = adapt(self._factories[row]())
        self._accelerate()
        return self.envs[row]

    def keep_options(self, rows: Sequence[int], options: Sequence[Any]) -> None:
        self.kept_options.update(zip(rows, options, strict=True))

    def apply(self, row: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        try:
            return function(self.envs[row], *args)
        finally:
            self._refresh_step(row)

    def save(self, rows: Sequence[int]) -> list[bytes]:
        return for_each_env(self._save_one, rows, rows)

    def loader(self, rows: Sequence[int], states: Sequence[bytes]) -> Callable[[], None]:
        loaders = for_each_env(lambda pair: self._loader(*pair), rows, [*zip(rows, states, strict=True)])

        def load() -> None:
            self._has_infos = True
            try:
                for_each_env(operator.call, rows, loaders)
            finally:
                self._accelerate()

        return load

    def libraries(self, rows: Sequence[int]) -> dict[str, str]:
        return {
            name: version for row in rows for name, version in snapshots.libraries(self.envs[row]).items()
        }

    def cancel_reset(self, row: int) -> None:
        """Forget a reset that was due, because the env has been reset from outside the block."""
        self._steps[row] = self.envs[row].step

    def close(self, before: Callable[[int], None]) -> None:
        def close_one(row: int) -> None:
            before(row)
            self.envs[row].close()
            acceleration.restore(self.envs[row])  # In the caller's process, the env may live on.

        for_each_env(close_one, range(len(self.envs)), range(len(self.envs)))

    def _save_one(self, row: int) -> bytes:
        due, vectors = self._steps[row], self._buffers.vector_rewards
        return saved.pack(
            saved.PYTHON,
            env=snapshots.save(self.envs[row]),
            obs=self._observations[row],
            is_due=type(due) is _Due,
            report=due.args[1] if type(due) is _Due else None,
            options=self.kept_options.get(row),
            seed=self.last_seeds.get(row),
            reward_kind=vectors and vectors.kind(row),
        )

    def _loader(self, row: int, state: bytes) -> Callable[[], None]:
        parts = saved.unpack(saved.PYTHON, state)
        load_env = snapshots.loader(self.envs[row], parts["env"])

        def load() -> None:
            load_env()
            self._observations[row], self.kept_options[row] = parts["obs"], parts["options"]
            self._steps[row] = (
                _Due(self._run_due, row, parts["report"]) if parts["is_due"] else self.envs[row].step
            )
            if parts["seed"] is not None:
                self.last_seeds[row] = parts["seed"]
            if parts["reward_kind"] and (vectors := self._buffers.vector_rewards):
                vectors.learn(row, parts["reward_kind"])  # It shapes the zeros of a reset that is due.

        return load

    def _accelerate(self) -> list[tuple[str, ...]]:
        """All envs together, since one env's factory may patch a class that another uses."""
        names = acceleration.accelerate(self.envs) if self.is_accelerated else []
        self._watch = Watch() if any(names) else None
        for row in range(len(self._steps)):
            self._refresh_step(row)
        return names

    def _refresh_step(self, row: int) -> None:
        """Take up a `step` that has been replaced, unless something else is due in its place."""
        if type(self._steps[row]) is not _Due:
            self.cancel_reset(row)

    def _store(self, rows: Sequence[int], endings: Endings, out: SlotView) -> None:
        buffers, observations, infos = self._buffers, self._observations, self._infos
        whole = len(rows) == len(infos)
        if not whole:
            observations, infos = [observations[row] for row in rows], [infos[row] for row in rows]
        out.store_obs(rows, observations)
        if (reward_is_float32 := buffers.reward_is_float32) is not None:  # Storing a vector corrects it.
            rewards = self._rewards
            for row in rows:
                reward_is_float32[row] = type(rewards[row]) is np.float32
        out.store_outcomes(rows, self._rewards, endings)
        if whole and infos == self._no_infos:
            if self._has_infos:
                buffers.info.ids.fill(0)
                self._has_infos = False
        else:
            self._has_infos = True
            for info in infos:
                if type(info) is not dict:
                    infos = for_each_env(_as_dict, rows, infos)
                    break
            buffers.info.write_each(rows, infos)

    def _reset(self, row: int, **arguments: Any) -> Step:
        """Reset an env, and return that in the form of a step."""
        self._buffers.running[0] = row
        self.cancel_reset(row)
        if arguments and (seed := arguments.get("seed")) is not None:
            self.last_seeds[row] = seed
        start = perf_counter_ns()
        result = self.envs[row].reset(**arguments)
        if self._buffers.on_reset is not None:
            self._buffers.on_reset(row, start)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise MismatchError(
                f"reset must return (observation, info), but returned a {type(result).__name__}"
            )
        return result[0], NO_REWARD, False, False, result[1]

    def _autoreset(self, row: int) -> Step:
        options = self.kept_options.get(row)
        return self._reset(row) if options is None else self._reset(row, options=copy.deepcopy(options))

    def _end_episode(self, row: int, result: Step) -> tuple[Any, Any, Any]:
        """The observation, reward and info to report."""
        buffers = self._buffers
        obs, reward, _, _, info = result
        if buffers.autoreset_mode == NEXT_STEP:
            self._steps[row] = _Due(self._run_due, row, None)
        elif buffers.autoreset_mode == SAME_STEP:
            # Everything is copied first: a reset may reuse whatever the env has just returned.
            buffers.final_obs.write(row, obs)
            buffers.final_info.write(row, info := _as_dict(info))
            if type(reward) is not np.float32:
                vectors = buffers.vector_rewards
                reward = as_reward(reward) if vectors is None else copy.copy(vectors.checked(row, reward))
            if type(result) is not _Restart:
                obs, _, _, _, info = self._autoreset(row)
        return obs, reward, info

    def _run_due(self, row: int, report: tuple[Any, dict[str, Any]] | None, action: Any) -> Step:
        """An automatic reset; or, given the first observation and info of a restart, the report of that."""
        if report is None:
            return self._autoreset(row)
        self.cancel_reset(row)
        return _Restart((report[0], NO_REWARD, False, True, report[1]))


def _as_dict(info: Any) -> dict[Any, Any]:
    if info is not None and not isinstance(info, Mapping):
        raise MismatchError(f"the info must be a dict, but is a {type(info).__name__}")
    return dict(info or {})
