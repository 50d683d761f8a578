"""The block of a compiled env."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.compiled.episodes import DUE, RESTARTED, UNDER_WAY
from shmvec.compiled.rows import EnvRows
from shmvec.compiled.single import SingleEnv
from shmvec.envs.block import NEXT_STEP, SAME_STEP, BlockBuffers, EnvSpec, SlotView

_NO_ROWS = np.zeros(0, np.int64)


class CompiledBlock:
    """Steps all its envs in a few compiled calls. See `Block` for the contract."""

    def __init__(self, envs: EnvRows) -> None:
        self._envs = envs
        self._singles: dict[int, SingleEnv] = {}
        self._all_began = False  # Whether every env has been reset, and none has a restart to report.
        self.specs = [EnvSpec(envs.env.observation_space, envs.env.action_space, {"render_modes": []}, None)]

    def attach(self, buffers: BlockBuffers) -> None:
        self._buffers = buffers
        self._kept_options: dict[int, Any] = {}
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
        envs.step(chosen, np.asarray(actions[0]), outcome, self._after_end, self._kept_options)
        self._store(chosen, out)
        if self._buffers.autoreset_mode == SAME_STEP and len(ended := self._find_ended(chosen, out)):
            self._keep_finals(ended, out)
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

    def close(self, before: Callable[[int], None]) -> None:
        self._envs.running = np.zeros(1, np.int64)  # Lets go of the link's shared memory.

    def _array(self, rows: Sequence[int]) -> Array:
        return self._envs.all if len(rows) == len(self._envs.all) else np.array(rows, np.int64)

    def _find_restarted(self, rows: Array) -> Array:
        self._envs.require_reset(rows)
        self._all_began = self._envs.phases.max() < RESTARTED
        return rows[self._envs.phases[rows] == RESTARTED]  # type: ignore[no-any-return]

    def _find_ended(self, rows: Array, out: SlotView) -> Array:
        over = out.terminated | out.truncated
        return over.nonzero()[0] if rows is self._envs.all else rows[over[rows]]

    def _store(self, rows: Array, out: SlotView) -> None:
        self._envs.observe(rows, _obs(out))
        if not self._infos_clear:
            self._buffers.info.ids[rows] = 0
            self._infos_clear = not self._buffers.info.ids.any()

    def _keep_finals(self, rows: Array, out: SlotView) -> None:
        table, obs = self._buffers.final_obs, _obs(out)
        if obs.ndim > 1:
            table.ids[rows], finals = table.as_arrays(obs.dtype, obs.shape[1:])
            finals[rows] = obs[rows]
        else:  # These are handed out as numbers, not as arrays.
            table.write_each(rows.tolist(), list(obs[rows]))
        self._buffers.final_info.ids[rows] = 0

    def _autoreset(self, rows: Array, out: SlotView) -> None:
        kept = self._kept_options
        self._envs.reset(rows, options=[kept.get(row) for row in rows.tolist()] if kept else ())
        self._envs.observe(rows, _obs(out))


def _obs(out: SlotView) -> Any:
    """A compiled env's observation is one array, so it has one leaf."""
    return out.obs[0]
