"""The drop-in for Stable-Baselines3's SubprocVecEnv."""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Unpack

import numpy as np

from shmvec.buffers.records import Rows
from shmvec.buffers.tree import Array
from shmvec.envs import access
from shmvec.envs.block import NoOptions
from shmvec.stepping.results import Finals, Result, Tables
from shmvec.stepping.stepper import Stepper
from shmvec.vector.prefetch import Prefetcher
from shmvec.vector.sb3_base import TIME_LIMIT, Indices, StepperVecEnv, as_batch
from shmvec.workers.options import ShmVecEnvOptions

_READ_ONLY = (access.has, access.get, access.is_wrapped)


class ShmVecEnv(StepperVecEnv):
    """A Stable-Baselines3 `VecEnv` that takes the place of `SubprocVecEnv`.

    Use it directly, or as `make_vec_env(..., vec_env_cls=ShmVecEnv)`. The spaces are those of env 0; the
    others must agree in shapes and dtypes. A worker holds several envs. Everything that it returns is the
    caller's to keep and to change.

    `seed(s)` gives env i `s + i` at the next `reset`, and `set_options` stores one dict, or a list with one
    for each env. `render` tiles the envs' frames. `metadata` has the env's "render_fps", for
    `VecVideoRecorder`. There is no `remotes` or `work_remotes`.

    Args:
        env_fns: A function for each of the N envs, which builds it in a worker.
        start_method: "fork", "forkserver" or "spawn". None starts clean interpreters, which need no main
            guard.
        **options: `num_workers`, `step_timeout` and the other keywords of
            `shmvec.workers.options.PoolOptions`.
    """

    def __init__(
        self,
        env_fns: Sequence[Callable[[], Any]],
        start_method: str | None = None,
        **options: Unpack[ShmVecEnvOptions],
    ) -> None:
        self._stepper = stepper = Stepper(
            env_fns,
            options if start_method is None else options | {"start_method": start_method},
            read_infos=_read_infos,
            equal_spaces=(),
            track_float32=True,
            vector_rewards=True,
            copyable=True,
        )
        self._hidden_attrs: set[str] = set()  # Those that `set_attr` has warned of.
        self._masks = Prefetcher(stepper, "action_masks")
        try:
            super().__init__(stepper.num_envs, *stepper.specs[0][:2])
        except BaseException:
            stepper.close()
            raise

    def reset(self) -> Any:
        """Reset all envs with what `seed` and `set_options` have stored. A pending step is dropped.

        Returns:
            Observations [N, ...] in the space's dtypes. The infos go to `reset_infos`.
        """
        seeds, options = self._start_over()
        self._masks.forget()
        obs, *_, (infos, _, _) = self._stepper.reset(seeds, [each or NoOptions() for each in options])
        self.reset_infos = tuple(infos)  # type: ignore[assignment]
        self._reset_seeds()
        self._reset_options()
        return obs

    def step_async(self, actions: Any) -> None:
        """Start a step, whose result comes from `step_wait`. A step that is still pending loses its result.

        Args:
            actions: [N, ...], or for a nested space a list with one action for each env. They are copied.
        """
        self._before_step()
        self._ticket = self._stepper.start_step(as_batch(self._stepper.action_tree, actions))

    def step_wait(self) -> tuple[Any, Array, Array, Any]:
        """Wait for `step_async`. With no step pending this is a `UsageError`.

        Returns:
            obs: [N, ...] in the space's dtypes. An env that is done has been reset, and gives its new
                observation.
            rewards: [N], or [N, R] from envs with a `reward_space` that give vectors. They are float32 if
                every env's was, and else float64.
            dones: bool [N].
            infos: A tuple of N new dicts. Each has the bool "TimeLimit.truncated". That of an env that is
                done has its last observation, as the env gave it, under "terminal_observation". An env that
                was restarted is done and truncated, with reward 0, and has "restarted".
        """
        return self._translate(self._stepper.finish(self._take_flight()))

    def step(self, actions: Any) -> tuple[Any, Array, Array, Any]:
        """Step every env, and return what `step_wait` does.

        Args:
            actions: As for `step_async`.
        """
        if type(self) is not ShmVecEnv:  # A subclass may have changed either half.
            return super().step(actions)
        self._before_step()
        return self._translate(self._stepper.step(as_batch(self._stepper.action_tree, actions)))

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        """Set an attribute on each env's outermost wrapper. A restarted env gets it again.

        As in SB3, an inner layer that has an attribute of this name keeps its own value and goes on using it.
        The first call that hides a name so gives a warning.

        Args:
            attr_name: The attribute's name.
            value: Each env gets its own copy.
            indices: An env's index, or several; None for all. Negative and repeated ones work.
        """
        hidden = self._apply(access.set_on_outermost, (attr_name, value), indices, key=attr_name)
        if any(hidden) and attr_name not in self._hidden_attrs:
            self._hidden_attrs.add(attr_name)
            warnings.warn(
                f"set_attr put {attr_name!r} on the outermost wrapper, as Stable-Baselines3 does, so the "
                f"{next(filter(None, hidden))} inside it goes on with its own value. To change that one, use "
                f'env_method("set_wrapper_attr", {attr_name!r}, value), or call a setter of the env.',
                stacklevel=2,
            )

    def env_method(
        self, method_name: str, *method_args: Any, indices: Indices = None, **method_kwargs: Any
    ) -> list[Any]:
        """Call a method of each env, or of the outermost wrapper that has it, and list the results.

        While "action_masks" is asked for before every step, the workers call it at the end of each step. It
        may then run once more than it is asked for, so it should have no side effects.

        Masks that are arrays or flat lists of numbers, of one shape and dtype, then travel through shared
        memory, and others by message. After `reset`, `set_attr` or another `env_method` the envs are asked
        again, so a mask is never stale.

        Args:
            method_name: The method's name.
            *method_args, **method_kwargs: Its arguments, the same for each env. They must be picklable.
            indices: An env's index, or several; None for all. Negative and repeated ones work.
        """
        if method_name == self._masks.method and indices is None and not (method_args or method_kwargs):
            self._require_open()
            return self._masks.call()
        return self._apply(access.call, (method_name, method_args, method_kwargs), indices)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers.

        It can be repeated, and arrays that were returned stay valid.
        """
        super().close()
        self._masks.close()

    def _load_with(self, load_envs: Callable[[], None], own: dict[str, Any]) -> None:
        self._masks.forget()
        super()._load_with(load_envs, own)

    def _before_step(self) -> None:
        self._require_open()
        self._masks.before_step()
        self._ticket = None

    def _translate(self, result: Result) -> tuple[Any, Array, Array, Any]:
        obs, rewards, terminated, truncated, (infos, finals, reward_is_float32) = result
        self._masks.after_step()
        dones = terminated
        if finals:
            reset_infos, dones = list(self.reset_infos), terminated | truncated
            for env, last_obs, last_info in zip(*finals, strict=True):
                reset_infos[env], infos[env] = infos[env], last_info
                last_info["terminal_observation"] = last_obs
            self.reset_infos = tuple(reset_infos)  # type: ignore[assignment]
        for info in infos:
            info[TIME_LIMIT] = False
        for env in finals.positions if finals else ():
            infos[env][TIME_LIMIT] = not terminated.item(env)
        return obs, rewards.astype(np.float32) if reward_is_float32 else rewards, dones, tuple(infos)

    def _apply_to_rows(
        self, function: Callable[..., Any], args: Sequence[Any], rows: list[int], key: Hashable
    ) -> list[Any]:
        if function not in _READ_ONLY:
            self._masks.forget()
        # An env that is listed again is called again, in a later round.
        rounds: dict[int, list[int]] = {}
        seen: Counter[int] = Counter()
        for position, env in enumerate(rows):
            rounds.setdefault(seen[env], []).append(position)
            seen[env] += 1
        results: dict[int, Any] = {}
        for positions in rounds.values():
            selection = self._stepper.select([rows[position] for position in positions])
            values = self._stepper.calls.apply(function, [args] * len(positions), selection, key=key)
            results.update(zip(positions, values, strict=True))
        return [results[position] for position in range(len(rows))]


def _read_infos(
    tables: Tables, rows: Rows, terminated: Array, truncated: Array
) -> tuple[list[dict[Any, Any]], Finals | None, bool]:
    """A dict for each env, the episodes that ended, and whether all rewards were float32."""
    reward_is_float32 = 0 not in tables.reward_is_float32.tobytes()
    return tables.info.values(rows), tables.finals(rows, terminated, truncated), reward_is_float32
