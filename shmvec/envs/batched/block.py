"""The block of a native vector env."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np
from gymnasium.error import ResetNeeded

from shmvec.buffers.actions import as_array
from shmvec.buffers.columns import object_array
from shmvec.buffers.records import ALL, RecordWriter, Rows
from shmvec.buffers.tree import Array, Leaf
from shmvec.envs import saved, snapshots
from shmvec.envs.batched.infos import full_columns, info_of, split_finals
from shmvec.envs.batched.shards import Output, Shard
from shmvec.envs.block import DISABLED, NEXT_STEP, SAME_STEP, BlockBuffers, EnvsFailed, NoOptions, SlotView
from shmvec.errors import MismatchError, ShmvecError, UsageError


class BatchedBlock:
    """Steps a shard, and translates its autoreset mode. See `Block` for the contract.

    In the shard's own mode, results pass through. SameStep is otherwise made by resetting ended envs at once,
    and Disabled by refusing to step them.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.specs = [shard.spec]
        self._all = np.arange(shard.count)
        self._obs: list[Array] = []  # For each leaf, the current observations [k, ...].
        self._owns_obs = False  # Or they are still the native env's arrays.

    def attach(self, buffers: BlockBuffers) -> None:
        shard, mode = self._shard, buffers.autoreset_mode
        if not (
            mode == shard.mode
            or (mode == SAME_STEP and shard.can_autoreset)
            or (mode == DISABLED and shard.mode == NEXT_STEP)
        ):
            raise UsageError(
                f"{shard.name}{'' if shard.is_bare else ', with its wrappers,'} has the autoreset mode "
                f"{shard.mode}, which cannot be turned into {mode} exactly. Build it with the mode {mode}, "
                f'or pass autoreset_mode="{shard.mode}" to ShmVectorEnv or Pool.'
            )
        self._buffers, shard.first = buffers, buffers.first_env
        self._ended: set[int] = set()  # Under Disabled, the envs that must be reset before they step.
        #: The envs whose next step is a reset, and whether that reports a restart.
        self._due: dict[int, bool] = {}

    def reset(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], out: SlotView) -> None:
        output = self._shard.reset(rows, seeds, self._common(options))
        self._ended.difference_update(rows)
        self._due = {row: self._due[row] for row in self._due.keys() - rows}
        self._store(rows, output, out)
        self._store_outcomes(rows, 0.0, False, False, out)

    def step(self, rows: Sequence[int], actions: list[Any], out: SlotView) -> None:
        if not self._obs:
            raise ResetNeeded("reset the envs before their first step")
        if self._ended and (ended := self._ended.intersection(rows)):
            raise ShmvecError(
                f"the episode of env {self._shard.first + min(ended)} has ended, and the autoreset mode is "
                "Disabled; reset it before its next step"
            )
        due = [row for row in rows if row in self._due] if self._due else []
        if len(due) < len(rows):
            self._step(rows, actions, out)  # Those that are due too, since a shard may step only as a whole.
        if due:
            self._reset_due(due, out)

    def repeat(self, rows: Sequence[int], out: SlotView) -> None:
        if not self._obs:
            raise ShmvecError("reset all the envs before a masked reset")
        self._store_obs(rows, [leaf[list(rows)] for leaf in self._obs], out)
        self._buffers.info.ids[list(rows)] = 0
        self._store_outcomes(rows, 0.0, False, False, out)

    def restore(self, seeds: Sequence[int]) -> None:
        self._keep_obs(range(len(seeds)), self._shard.reseed(seeds))
        self._due = dict.fromkeys(range(len(seeds)), True)

    def keep_options(self, rows: Sequence[int], options: Sequence[Any]) -> None:
        if any(options):
            raise UsageError(
                f"{self._shard.name} does its automatic resets itself, and takes no options for them; "
                "leave keep_options out"
            )

    def apply(self, row: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        single = self._shard.single(row)
        return function(_Row(self._shard, row) if single is None else single, *args)

    def save(self, rows: Sequence[int]) -> list[bytes]:
        """The first env's state is that of the whole shard. The others say only where they stand in it."""
        if not rows:
            return []
        with self._as_a_whole(rows):
            whole = {
                "env": snapshots.save(self._shard.env),
                "obs": self._obs,
                "ended": self._ended,
                "due": self._due,
            }
            return [
                saved.pack(saved.BATCHED, place=(row, len(rows)), **({} if row else whole)) for row in rows
            ]

    def loader(self, rows: Sequence[int], states: Sequence[bytes]) -> Callable[[], None]:
        if not rows:
            return lambda: None
        with self._as_a_whole(rows):
            whole, *_ = each = [saved.unpack(saved.BATCHED, state) for state in states]
            if [parts["place"] for parts in each] != [(row, len(rows)) for row in rows]:
                raise UsageError(
                    f"the state is of a batch of {whole['place'][1]} envs, which are one object, but this "
                    f"worker has {len(rows)}; use the num_workers with which it was saved, and keep the order"
                )
            load_env = snapshots.loader(self._shard.env, whole["env"])

        def load() -> None:
            with self._as_a_whole(rows):
                load_env()
            self._obs, self._ended, self._due = whole["obs"], whole["ended"], whole["due"]
            self._owns_obs = False

        return load

    def libraries(self, rows: Sequence[int]) -> dict[str, str]:
        return snapshots.libraries(self._shard.env)

    def close(self, before: Callable[[int], None]) -> None:
        before(0)
        self._shard.env.close()

    @contextlib.contextmanager
    def _as_a_whole(self, rows: Sequence[int]) -> Iterator[None]:
        """Around saving or loading, which works for all the envs or for none."""
        try:
            if len(rows) < len(self._all):
                raise UsageError(
                    f"the envs of {self._shard.name} are one object, so they are saved and loaded only all "
                    "together; leave out env_ids"
                )
            yield
        except Exception as error:
            raise EnvsFailed(dict.fromkeys(rows, error)) from None

    def _step(self, rows: Sequence[int], actions: list[Any], out: SlotView) -> None:
        shard, mode = self._shard, self._buffers.autoreset_mode
        step = output, rewards, terminated, truncated = shard.step(rows, self._batch(actions, ALL))
        rewards, terminated, truncated = as_array(rewards), as_array(terminated), as_array(truncated)
        if not rewards.shape == terminated.shape == truncated.shape == (len(rows),):
            raise MismatchError(
                f"rewards, terminated and truncated must each have shape {(len(rows),)}, but have "
                f"{rewards.shape}, {terminated.shape} and {truncated.shape}"
                + ("; for vector rewards, pass factories of single envs" if rewards.ndim > 1 else "")
            )
        self._store_outcomes(rows, rewards, terminated, truncated, out)
        if mode == NEXT_STEP:
            self._store(rows, output, out)
            return
        at = self._index(rows)
        positions = (out.terminated[at] | out.truncated[at]).nonzero()[0]
        ended = self._all[at][positions]
        if shard.mode == SAME_STEP:
            infos, finals = split_finals(output.infos, output.size, positions.tolist())
            for row, (obs, info) in zip(ended.tolist(), finals, strict=True):
                self._buffers.final_obs.write(row, obs)
                self._buffers.final_info.write(row, info)
            output = output._replace(infos=infos)
        self._store(rows, output, out)
        if mode == DISABLED:
            self._ended.update(ended.tolist())
        elif shard.mode != SAME_STEP and len(ended):
            self._write_final_obs(ended.tolist())
            self._write_infos(self._buffers.final_info, ended.tolist(), output._replace(asked=positions))
            first = shard.autoreset(ended, self._batch(actions, positions), step)
            self._store(ended.tolist(), first, out)

    def _reset_due(self, rows: list[int], out: SlotView) -> None:
        buffers, output = self._buffers, self._shard.reset(rows, ())
        self._ended.difference_update(rows)
        self._store(rows, output, out)
        self._store_outcomes(rows, 0.0, False, [self._due[row] for row in rows], out)
        for row, info in zip(rows, _each_info(output), strict=True):
            if self._due.pop(row):
                buffers.info.write(row, info | {"restarted": True})
                if buffers.autoreset_mode == SAME_STEP:
                    self._write_final_obs([row])
                    buffers.final_info.write(row, info | {"restarted": True})
                elif buffers.autoreset_mode == NEXT_STEP:
                    self._due[row] = False

    def _common(self, options: Sequence[Any]) -> Any:
        """The one dict of options that a native reset takes."""
        first, *others = (None if isinstance(each, NoOptions) else each for each in options)
        if any(each is not first and cloudpickle.dumps(each) != cloudpickle.dumps(first) for each in others):
            raise ShmvecError(
                f"{self._shard.name} takes the same reset options for all its envs; pass one dict"
            )
        return copy.deepcopy(first)

    def _batch(self, actions: list[Any], positions: Rows) -> Any:
        """Actions as a native env takes them. They are copies, since it may keep or change them."""
        tree = self._buffers.actions
        return tree.nest(
            [
                tuple(object_array(column)[positions]) if leaf.dtype is None else np.array(column)[positions]
                for leaf, column in zip(tree.leaves, actions, strict=True)
            ]
        )

    def _index(self, rows: Sequence[int]) -> Rows:
        return ALL if len(rows) == len(self._all) else np.array(rows)

    def _store(self, rows: Sequence[int], output: Output, out: SlotView) -> None:
        self._store_obs(rows, self._keep_obs(rows, output), out)
        self._write_infos(self._buffers.info, rows, output)

    def _keep_obs(self, rows: Sequence[int], output: Output) -> list[Array]:
        """Note the current observations of these envs, and return them with an array for each leaf."""
        leaves = [_column(leaf, output)[output.asked] for leaf in self._buffers.obs.leaves]
        if len(rows) == len(self._all):
            self._obs, self._owns_obs = leaves, False
            return leaves
        if not self._owns_obs:
            blank = (np.zeros((len(self._all), *leaf.shape[1:]), leaf.dtype) for leaf in leaves)
            self._obs, self._owns_obs = [leaf.copy() for leaf in self._obs] or list(blank), True
        for kept, leaf in zip(self._obs, leaves, strict=True):
            kept[list(rows)] = leaf
        return leaves

    def _store_obs(self, rows: Sequence[int], leaves: list[Array], out: SlotView) -> None:
        for index, (target, leaf) in enumerate(zip(out.obs, leaves, strict=True)):
            if target is None:
                self._buffers.pickled_obs.setdefault(index, {}).update(zip(rows, leaf, strict=True))
            else:
                target[self._index(rows)] = leaf

    def _store_outcomes(
        self, rows: Sequence[int], rewards: Any, terminated: Any, truncated: Any, out: SlotView
    ) -> None:
        at = self._index(rows)
        out.rewards[at], out.terminated[at], out.truncated[at] = rewards, terminated, truncated
        if (flags := self._buffers.reward_is_float32) is not None:
            np.asarray(flags)[at] = getattr(rewards, "dtype", None) == np.float32

    def _write_final_obs(self, rows: list[int]) -> None:
        """Record the current observations of these envs as final."""
        table, nest, at = self._buffers.final_obs, self._buffers.obs.nest, np.array(rows)
        if not table.write_columns(at, nest([leaf[at] for leaf in self._obs])):
            for row in rows:
                table.write(row, nest([leaf[row] for leaf in self._obs]))

    def _write_infos(self, table: RecordWriter, rows: Sequence[int], output: Output) -> None:
        if len(rows) == len(self._all) and table.write_usual_columns(output.infos):
            return
        columns = full_columns(output.infos, output.size, output.asked)
        if columns is None or not table.write_columns(self._index(rows), columns):
            for row, info in zip(rows, _each_info(output), strict=True):
                table.write(row, info)


def _column(leaf: Leaf, output: Output) -> Array:
    """One leaf of the observations, in its space's dtype."""
    values = leaf.pick(output.obs)
    array = object_array(values) if leaf.dtype is None else as_array(values)
    if array.shape != (expected := (output.size, *leaf.shape)):
        raise MismatchError(f"{leaf.name} has shape {array.shape}, but its space needs a batch of {expected}")
    return array if leaf.dtype is None else leaf.cast(array)


def _each_info(output: Output) -> list[dict[Any, Any]]:
    return [info_of(output.infos, output.size, row) for row in np.arange(output.size)[output.asked].tolist()]


class _Row:
    """Stands for one env of a shard in `get_attr`, `set_attr` and `call`.

    A native env has attributes only as a whole. Its plain settings hold for each env. An array might be taken
    for one env's own, and a method would run once for each env, so those are refused.
    """

    _shard: Shard
    _row: int

    def __init__(self, shard: Shard, row: int) -> None:
        vars(self).update(shard.spec._asdict(), _shard=shard, _row=row, unwrapped=self)

    def render(self) -> Any:
        return self._shard.render(self._row)

    def __getattr__(self, name: str) -> Any:
        env = self._shard.env
        value = getattr(env if hasattr(env, name) else env.unwrapped, name)
        if not (value is None or np.isscalar(value)):
            self._refuse(name, "only its numbers and strings can be read")
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        self._refuse(name, "set it in make")

    def _refuse(self, name: str, advice: str) -> NoReturn:
        raise UsageError(
            f"the envs of {self._shard.name} share {name!r}, since they are one object; {advice}"
        )
