"""The stepping contract: a block holds some envs, and fills the arrays that it is handed."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from gymnasium import Space

from shmvec.buffers.records import RecordWriter
from shmvec.buffers.rewards import RewardWriter
from shmvec.buffers.ring import Slot
from shmvec.buffers.tree import Array, Leaf, Tree
from shmvec.errors import MismatchError

NEXT_STEP, SAME_STEP, DISABLED = AUTORESET_MODES = "NextStep", "SameStep", "Disabled"

#: Terminated and truncated, by row, for the envs whose episodes ended.
Endings = dict[int, tuple[bool, bool]]

_ROW_BY_ROW_BYTES = 2048  # Above this, gathering rows before storing them costs more than it saves.
_VECTOR_ADVICE = (
    "; reduce it to one in a wrapper. For vector rewards, give every env a reward_space of that shape, and "
    "use Pool, ShmVectorEnv, ShmVecEnv, PlainVecEnv or RolloutCollector, with envs of a single agent"
)


class EnvSpec(NamedTuple):
    """What the parent learns of an env without building one."""

    observation_space: Space[Any]
    action_space: Space[Any]
    metadata: dict[str, Any]
    render_mode: str | None


class AcceleratedSpec(EnvSpec):
    """The spec of an env with fast methods. It unpacks as any other."""

    accelerated: tuple[str, ...] = ()  #: The classes of the layers that got them as it was built.

    def _replace(self, **fields: Any) -> "AcceleratedSpec":
        spec = super()._replace(**fields)
        spec.accelerated = self.accelerated
        return spec


class NoOptions(dict[str, Any]):
    """As a reset's options: leave the argument out, as SB3 does, so that `reset(self, seed)` will do."""


class EnvsFailed(Exception):
    """Envs of a block raised. `errors` maps their rows to the exceptions."""

    def __init__(self, errors: Mapping[int, BaseException]) -> None:
        super().__init__(errors)
        self.errors = errors


@dataclass
class BlockBuffers:
    """A block's rows of the `StepBuffers`, and the settings that the caller chose for it."""

    obs: Tree
    actions: Tree
    autoreset_mode: str
    info: RecordWriter
    final_info: RecordWriter  #: Under SameStep, of each env whose episode ended.
    final_obs: RecordWriter  #: Also only under SameStep.
    reward_is_float32: Any  #: None, or a memoryview of k bools: whether each env's reward was a float32.
    running: memoryview  #: One word: the row in progress, for the report if the worker dies or hangs.
    #: Observations of no fixed size that the worker has yet to send: leaf index -> row -> value.
    pickled_obs: dict[int, dict[int, Any]] = field(default_factory=dict)
    #: Called after each env's reset, with its row and the reset's start time in `perf_counter_ns`.
    on_reset: Callable[[int, int], None] | None = None
    #: Called with exceptions by row and the phase that raised. It rebuilds the envs or raises `EnvsFailed`.
    on_errors: Callable[[Mapping[int, BaseException], str], None] | None = None
    first_env: int = 0  #: What the caller calls row 0. Each of a server's trainers has its own numbering.
    vector_rewards: RewardWriter | None = None  #: Set if the rings have room for those.


class SlotView:
    """A block's rows of one slot of the ring: where one step goes.

    It stores by plain loops over memoryviews. Real envs leave the caches cold, and then a C routine that
    runs once a step, such as `struct.pack`, costs several times what such a loop does.
    """

    def __init__(self, slot: Slot, envs: slice, buffers: BlockBuffers) -> None:
        self.obs = [None if leaf is None else leaf[envs] for leaf in slot.obs]  #: For each leaf, [k, ...].
        self.rewards = slot.rewards[envs]  #: float64 [k], or [k, ...] with room for vector rewards.
        self.terminated = slot.terminated[envs]  #: bool [k]
        self.truncated = slot.truncated[envs]  #: bool [k]
        self._count = len(self.rewards)
        self._pickled_obs = buffers.pickled_obs
        self._vector_rewards, self._reward_is_float32 = buffers.vector_rewards, buffers.reward_is_float32
        self._leaves = [
            (index, leaf, leaf.dtype, column, _memory(column), _spans(self._count, leaf.shape))
            for index, (leaf, column) in enumerate(zip(buffers.obs.leaves, self.obs, strict=True))
        ]
        self._scalars: Any = tuple(array.data for array in (self.rewards, self.terminated, self.truncated))
        self._all_false = bytes(self._count)

    def store_obs(self, rows: Sequence[int], observations: Sequence[Any]) -> None:
        """Store single observations."""
        for index, leaf, dtype, column, memory, spans in self._leaves:
            values = _pick_all(leaf, rows, observations) if leaf.path else observations
            if column is None:
                self._pickled_obs.setdefault(index, {}).update(zip(rows, values, strict=True))
                continue
            try:
                # The memoryview checks each one as it copies, but is slow at strides.
                if spans and (first := values[0]).dtype is dtype and first.strides[0] == first.itemsize:
                    for row, value in zip(rows, values):  # noqa: B905
                        memory[spans[row]] = value
                    continue
                shape = leaf.shape
                for value in values:
                    if value.dtype is not dtype or value.shape != shape:
                        break
                else:  # Nothing needs converting, so these are plain copies.
                    if len(rows) < self._count:
                        for row, value in zip(rows, values):  # noqa: B905
                            column[row] = value
                    elif memory is None or spans:
                        column[...] = values
                    else:
                        memory[:] = b"".join(values)
                    continue
            except Exception:  # Not an array, or not one that fits as it is.
                pass
            _convert(leaf, column, rows, values)

    def store_outcomes(self, rows: Sequence[int], rewards: Sequence[Any], endings: Endings) -> None:
        """`rewards` has an entry for each of the block's envs."""
        reward_words, terminated, truncated = self._scalars
        try:
            for row in rows:
                reward_words[row] = rewards[row]
        except Exception:  # A reward that is no plain number, or rows with room for vectors.
            self._convert_rewards(rows, rewards)
        # Workers share these cache lines, so they are written only when they change.
        if terminated.tobytes() != self._all_false or truncated.tobytes() != self._all_false:
            for row in rows:
                terminated[row] = truncated[row] = False
        if endings:
            for row, flags in endings.items():
                terminated[row], truncated[row] = flags

    def _convert_rewards(self, rows: Sequence[int], rewards: Sequence[Any]) -> None:
        if (writer := self._vector_rewards) is None:
            self.rewards[list(rows)] = for_each_env(as_reward, rows, [rewards[row] for row in rows])
            return
        if (batch := writer.stacked([rewards[row] for row in rows])) is not None:
            at = slice(None) if len(rows) == self._count else list(rows)
            self.rewards[at] = batch
            if self._reward_is_float32 is not None:
                np.asarray(self._reward_is_float32)[at] = batch.dtype == np.float32
            return

        def store(row: int) -> None:
            self.rewards[row] = reward = writer.checked(row, rewards[row])
            if self._reward_is_float32 is not None and isinstance(reward, np.ndarray):
                self._reward_is_float32[row] = reward.dtype == np.float32

        for_each_env(store, rows, rows)
        if writer.gives_numbers():  # From now on they are stored as fast as those of any other env.
            self._scalars = self.rewards.reshape(self._count, -1)[:, 0].data, *self._scalars[1:]


def as_reward(value: Any) -> float:
    if isinstance(value, float):
        return value
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        advice = _VECTOR_ADVICE if array.size > 1 else ""
        raise MismatchError(f"the reward must be one number, but is {value!r}{advice}")
    return float(array.item())


def _memory(column: Array | None) -> Any:
    """A column of vectors as one flat run of items; any other as bytes, if its rows are small."""
    if column is not None and column.size and column.ndim == 2:
        return column.reshape(-1).data
    return column.reshape(-1).view(np.uint8).data if column is not None and _is_small(column) else None


def _is_small(column: Array) -> bool:
    return 0 < column[:1].nbytes <= _ROW_BY_ROW_BYTES


@functools.cache
def _spans(count: int, shape: tuple[int, ...]) -> list[slice]:
    """Where each row lies in the `_memory` of a column of vectors. Empty for any other."""
    width = shape[0] if len(shape) == 1 else 0
    return [slice(row * width, (row + 1) * width) for row in range(count if width else 0)]


def for_each_env(function: Callable[[Any], Any], rows: Sequence[int], values: Sequence[Any]) -> list[Any]:
    """Map `function` over the envs' values. What it raises is collected by row, in an `EnvsFailed`."""
    results, errors = [], dict[int, BaseException]()
    for row, value in zip(rows, values, strict=True):
        try:
            results.append(function(value))
        except EnvsFailed as failed:
            errors.update(failed.errors)
        except Exception as error:
            errors[row] = error
    if errors:
        raise EnvsFailed(errors)
    return results


def _pick_all(leaf: Leaf, rows: Sequence[int], observations: Sequence[Any]) -> Sequence[Any]:
    values = observations
    try:
        for key in leaf.path:
            values = [value[key] for value in values]
    except (LookupError, TypeError):
        return for_each_env(leaf.pick, rows, observations)
    return values


def _convert(leaf: Leaf, column: Array, rows: Sequence[int], values: Sequence[Any]) -> None:
    if _is_small(column):
        with contextlib.suppress(TypeError, ValueError):  # Going env by env then finds the one at fault.
            batch = np.array(values)
            # Mixed integers can turn into floats on the way, and lose digits.
            if batch.shape[1:] == leaf.shape and batch.dtype.kind == column.dtype.kind:
                column[... if len(rows) == len(column) else list(rows)] = leaf.cast(batch)
                return
    for row, array in zip(rows, for_each_env(leaf.conform, rows, values), strict=True):
        column[row] = array


class Block(Protocol):
    """Envs in rows 0 to k-1. Seeding, autoreset and final observations live here and nowhere else.

    `rows` always ascend, and are a `range` when they are all k. A method that envs made fail raises
    `EnvsFailed`.
    """

    #: One for each env; or a single one that stands for all.
    specs: list[EnvSpec]

    def attach(self, buffers: BlockBuffers) -> None:
        """Write to `buffers` from now on, and forget any reset that was due."""

    def reset(self, rows: Sequence[int], seeds: Sequence[Any], options: Sequence[Any], out: SlotView) -> None:
        """Reset these envs. Store their observations and infos, with zero rewards and flags."""

    def step(self, rows: Sequence[int], actions: list[Any], out: SlotView) -> None:
        """Step these envs. `actions` has a column for each leaf, with an entry for each of `rows`."""

    def repeat(self, rows: Sequence[int], out: SlotView) -> None:
        """Store the current observations of these envs again, with zero rewards and flags and no info."""

    def restore(self, seeds: Sequence[int]) -> None:
        """Stand in for a block that was lost: reset every env, and make its next step report that.

        The report is reward 0, truncated, `info["restarted"]` and the first observation, which is
        the final one too. The env does not step, and the autoreset mode goes on from there.
        """

    def keep_options(self, rows: Sequence[int], options: Sequence[Any]) -> None:
        """Pass these options to the automatic resets of these envs."""

    def apply(self, row: int, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Return `function(env, *args)`."""

    def save(self, rows: Sequence[int]) -> list[bytes]:
        """For each of these envs, all that decides its future: a reset that is due and kept options too."""

    def loader(self, rows: Sequence[int], states: Sequence[bytes]) -> Callable[[], None]:
        """Check that these envs can take these states, and change nothing. The result loads them."""

    def libraries(self, rows: Sequence[int]) -> dict[str, str]:
        """The versions of the libraries whose objects `save` stores."""

    def close(self, before: Callable[[int], None]) -> None:
        """Close the envs, calling `before(row)` ahead of each that may take long."""


@runtime_checkable
class BlockFactory(Protocol):
    """An env factory that builds many envs at once. A pool of equal ones makes use of that."""

    def make_block(self, envs: range) -> Block:
        """The block for these env indices."""

    def default_workers(self, num_envs: int, cores: int) -> int:
        """How many workers make stepping faster; 0 if it is fastest in the caller's process."""
