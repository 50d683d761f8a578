"""The block of a compiled env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.compiled.cached import cached_kernel
from shmvec.compiled.episodes import DUE, RESTARTED, UNDER_WAY
from shmvec.compiled.rows import EnvRows
from shmvec.compiled.single import SingleEnv
from shmvec.envs import saved
from shmvec.envs.block import NEXT_STEP, SAME_STEP, BlockBuffers, EnvSpec, SlotView, for_each_env
from shmvec.errors import UsageError

_NO_ROWS = np.zeros(0, np.int64)


class CompiledBlock:
    """Steps all its envs in a few compiled calls. See `Block` for the contract."""

    def __init__(self, envs: EnvRows) -> None:
        self._envs = envs
        self._singles: dict[int, SingleEnv] = {}
        self._all_began = False  # Whether every env has been reset, and none has a restart to report.
        self._ended = np.zeros(len(envs.all), np.int64)
        _compile_kernels()
        self.specs = [EnvSpec(envs.env.observation_space, envs.env.action_space, {"render_modes": []}, None)]

    def attach(self, buffers: BlockBuffers) -> None:
        self._buffers = buffers
        self._kept_options: dict[int, Any] = {}
        #: The schema id of a final observation, and the rows of its table. Set by the first one.
        self._finals: tuple[int, Array] | None = None
        self._infos_clear = False  # Clearing infos reads a word for every env, so it is done only once.
        self._after_end = DUE if buffers.autoreset_mode == NEXT_STEP else UNDER_WAY
        self._envs.running = np.frombuffer(buffers.running, np.int64)
        self._envs.cancel_due()

    def reset(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], out: SlotView) -> None:
        self._envs.reset(self._array(rows), seeds, options)
        self.repeat(rows, out)

    def step(self, rows: Sequence[int], actions: list[Any], out: SlotView) -> None:
        envs, chosen = self._envs, self._array(rows)
        restarted = _NO_ROWS if self._all_began else self._find_restarted(chosen)
        outcome = out.rewards, out.terminated, out.truncated
        all_under_way = self._all_began and self._after_end == UNDER_WAY
        envs.step(chosen, np.asarray(actions[0]), outcome, self._after_end, self._kept_options, all_under_way)
        self._store(chosen, out)
        if self._buffers.autoreset_mode == SAME_STEP and len(ended := self._keep_finals(chosen, out)):
            self._autoreset(np.setdiff1d(ended, restarted) if len(restarted) else ended, out)
        if len(restarted):
            self._infos_clear = False
            for table in self._buffers.info, self._buffers.final_info:
                table.write_each(restarted.tolist(), [{"restarted": True}] * len(restarted))

    def repeat(self, rows: Sequence[int], out: SlotView) -> None:
        chosen = self._array(rows)
        self._envs.require_reset(chosen)
        out.rewards[chosen], out.terminated[chosen], out.truncated[chosen] = 0.0, False, False
        self._store(chosen, out)

    def restore(self, seeds: Sequence[int]) -> None:
        self._envs.reset(self._envs.all, seeds, [self._kept_options.get(row) for row in range(len(seeds))])
        self._envs.phases[:], self._all_began = RESTARTED, False

    def keep_options(self, rows: Sequence[int], options: Sequence[Any]) -> None:
        kept = self._kept_options | dict(zip(rows, options, strict=True))
        self._kept_options = {row: given for row, given in kept.items() if given}

    def apply(self, row: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if row not in self._singles:
            self._singles[row] = SingleEnv(self._envs, row)
        return function(self._singles[row], *args)

    def save(self, rows: Sequence[int]) -> list[bytes]:
        env, kept = self._describe(), self._kept_options
        values = zip(
            *(_bytes_of(array)[self._array(rows)] for array in self._envs.saved_arrays()), strict=True
        )
        return [
            saved.pack(saved.COMPILED, env=env, values=[*map(bytes, own)], options=kept.get(row))
            for row, own in zip(rows, values, strict=True)
        ]

    def loader(self, rows: Sequence[int], states: Sequence[bytes]) -> Callable[[], None]:
        env = self._describe()

        def unpack(state: bytes) -> dict[str, Any]:
            parts = saved.unpack(saved.COMPILED, state)
            if parts["env"] != env:
                raise UsageError(f"the state is that of {parts['env']}, but this env is {env}")
            return parts

        each = for_each_env(unpack, rows, states)

        def load() -> None:
            for index, array in enumerate(map(_bytes_of, self._envs.saved_arrays())):
                values = np.frombuffer(b"".join([parts["values"][index] for parts in each]), np.uint8)
                array[self._array(rows)] = values.reshape(len(rows), array.shape[1])
            self.keep_options(rows, [parts["options"] for parts in each])
            self._all_began = self._infos_clear = False

        return load

    def libraries(self, rows: Sequence[int]) -> dict[str, str]:
        return {}

    def close(self, before: Callable[[int], None]) -> None:
        self._envs.running = np.zeros(1, np.int64)  # Releases the link's shared memory.

    def _describe(self) -> str:
        """What an env must have in common with this one to take its state."""
        envs, env = self._envs, self._envs.env
        state, params = (
            ", ".join(
                f"{name} {dtype[name].base}{list(dtype[name].shape) or ''}" for name in dtype.names or ()
            )
            for dtype in (envs.states.dtype, envs.params.dtype)
        )
        return (
            f"a compiled env with the state ({state}), the params ({params}), observations of shape "
            f"{env.observation_space.shape}, {type(env.action_space).__name__} actions and "
            f"max_episode_steps={env.max_episode_steps}"
        )

    def _array(self, rows: Sequence[int]) -> Array:
        return self._envs.all if len(rows) == len(self._envs.all) else np.array(rows, np.int64)

    def _find_restarted(self, rows: Array) -> Array:
        self._envs.require_reset(rows)
        self._all_began = self._envs.phases.max() < RESTARTED
        return rows[self._envs.phases[rows] == RESTARTED]  # type: ignore[no-any-return]

    def _store(self, rows: Array, out: SlotView) -> None:
        self._envs.observe(rows, _obs(out))
        if not self._infos_clear:
            self._buffers.info.ids[rows] = 0
            self._infos_clear = not self._buffers.info.ids.any()

    def _keep_finals(self, rows: Array, out: SlotView) -> Array:
        """Record the final observations and infos of the envs that have ended, and return their rows."""
        ended = self._ended[: _find_ended(rows, out.terminated, out.truncated, self._ended)]
        if not len(ended):
            return ended
        table, obs, info_ids = self._buffers.final_obs, _obs(out), self._buffers.final_info.ids
        if obs.ndim == 1:  # These are handed out as numbers, not as arrays.
            table.write_each(ended.tolist(), list(obs[ended]))
            info_ids[ended] = 0
            return ended
        if self._finals is None:
            self._finals = table.as_arrays(obs.dtype, obs.shape[1:])
        _copy_finals(ended, np.frombuffer(obs, np.uint8), *self._finals, table.ids, info_ids)
        return ended

    def _autoreset(self, rows: Array, out: SlotView) -> None:
        kept = self._kept_options
        self._envs.reset(rows, options=[kept.get(row) for row in rows.tolist()] if kept else ())
        self._envs.observe(rows, _obs(out))


def _bytes_of(array: Array) -> Array:
    """A view uint8 [k, size] of k records."""
    return np.ndarray((len(array), array.itemsize), np.uint8, array)


def _obs(out: SlotView) -> Any:
    """A compiled env's observation is one array, so it has one leaf."""
    return out.obs[0]


@cached_kernel
def _find_ended(rows: Array, terminated: Array, truncated: Array, ended: Array) -> int:
    """Write those of `rows` that have a flag to `ended`. Returns their count."""
    count = 0
    for row in rows:
        ended[np.uint64(count)] = row  # Kept only if `count` moves on. A branch would be mispredicted.
        count += terminated[np.uint64(row)] | truncated[np.uint64(row)]
    return count


@cached_kernel
def _copy_finals(
    rows: Array, obs: Array, schema_id: int, table: Array, obs_ids: Array, info_ids: Array
) -> None:
    """Copy these rows of `obs`, which is flat bytes, to `table`, and record an empty final info for each."""
    obs_rows = obs.reshape((len(table), -1))
    for row in rows:
        obs_ids[row], info_ids[row] = schema_id, 0
        source, target = obs_rows[row], table[row]
        for byte in range(len(source)):
            target[byte] = source[byte]


def _compile_kernels() -> None:
    """The first episode may end at any step, and compiling then would count against `step_timeout`."""
    flags, ids, table = np.zeros(1, bool), np.zeros(1, np.int64), np.zeros((1, 1), np.uint8)
    _find_ended(_NO_ROWS, flags, flags, ids)
    _copy_finals(_NO_ROWS, table[0], 0, table, ids, ids)
