"""Running normalisation of observations and rewards."""

import functools
import json
import math
import numbers
import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.buffers.tree import Array, Tree
from shmvec.compiled.gae import check_discount
from shmvec.compiled.stats import EPSILON, NotFiniteError, RunningStats
from shmvec.errors import UsageError

FORMAT, VERSION = "shmvec-normalizer", 1
_SETTINGS = "observations", "rewards", "gamma", "clip", "frozen"


class Statistics(NamedTuple):
    obs: dict[tuple[Any, ...], RunningStats]  #: By the path of each normalised leaf.
    returns: RunningStats


class Normalizer:
    """Running statistics that a `RolloutCollector` gathers and applies. They suit any number of envs.

    They change only when a rollout is complete. A NaN or an infinity from an env is a `ValueError` that names
    the env, and leaves them as they were.

    Args:
        observations: Turn each floating-point leaf into `(x - mean) / sqrt(var + 1e-8)`, in float32. Integer
            leaves, such as images, stay as they are.
        rewards: Divide rewards by the standard deviation of the discounted return.
        gamma: The discount of that return, from 0 to 1.
        clip: Both results are held within ±`clip`. None sets no limit.
        frozen: Apply the statistics without changing them. The attribute may be set between rollouts.
    """

    def __init__(
        self,
        *,
        observations: bool = True,
        rewards: bool = True,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        frozen: bool = False,
    ) -> None:
        for name, flag in ("observations", observations), ("rewards", rewards), ("frozen", frozen):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        self.observations, self.rewards, self.frozen = bool(observations), bool(rewards), bool(frozen)
        self.gamma, self.clip = check_discount("gamma", gamma), _checked_clip(clip)
        self._statistics = Statistics({}, RunningStats.empty())

    def normalize(self, obs: Any) -> Any:
        """Observations as a policy would see them now. It changes neither them nor the statistics.

        Args:
            obs: One observation or a batch, nested as the space is.

        Returns:
            The same nest, with a new float32 array for each normalised leaf. Other leaves are not copied.

        Raises:
            UsageError: It normalises observations, and has seen none yet.
        """
        if self.observations and not self._statistics.obs:
            raise UsageError("this normaliser has seen no observation; collect a rollout, or load one")
        for path, stats in self._statistics.obs.items():
            obs = _replaced(obs, path, functools.partial(stats.normalize, clip=self.clip or math.inf))
        return obs

    def state_dict(self) -> dict[str, Any]:
        """Settings and statistics as plain dicts, lists and numbers, for a checkpoint of the caller's."""
        obs, returns = self._statistics
        return {
            "format": FORMAT,
            "version": VERSION,
            "settings": {name: getattr(self, name) for name in _SETTINGS},
            "observations": [{"path": list(path), **_plain(stats)} for path, stats in obs.items()],
            "returns": _plain(returns),
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """A new normaliser with saved settings and statistics.

        Args:
            state: What `state_dict` returned. One that is damaged, or of a newer version, is a `ValueError`.
        """
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError(f'it is not a saved normaliser: its "format" is not "{FORMAT}"')
        if (version := state.get("version")) != VERSION:
            raise ValueError(
                f"the normaliser has version {version!r}, but this shmvec reads {VERSION}; upgrade shmvec"
            )
        try:
            normalizer = cls(**{name: state["settings"][name] for name in _SETTINGS})
            obs = {tuple(entry["path"]): _parsed(entry) for entry in state["observations"]}
            normalizer._statistics = Statistics(obs, _parsed(state["returns"], shape=()))
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the saved normaliser is damaged: {error!r}") from None
        return normalizer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and statistics as JSON.

        Args:
            path: The file, in a folder that exists. It is replaced atomically, so a crash leaves the old or
                the new.
        """
        text, target = json.dumps(self.state_dict(), allow_nan=False), Path(path).resolve()
        # Unlike a temporary file, one in a temporary folder gets the permissions that the umask allows.
        with tempfile.TemporaryDirectory(prefix=".shmvec-", dir=target.parent) as folder:
            with open(temporary := Path(folder, target.name), "w", encoding="utf-8") as file:
                file.write(text + "\n")
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, target)

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, frozen: bool | None = None) -> Self:
        """A new normaliser from a file that `save` wrote.

        Args:
            path: The file. One that is damaged, or of a newer version, is a `ValueError`.
            frozen: Whether the result is frozen. None keeps the saved setting.
        """
        try:
            normalizer = cls.from_state_dict(json.loads(Path(path).read_bytes()))
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved normaliser, or is damaged: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if frozen is not None:
            normalizer.frozen = frozen
        return normalizer


class Scaling:
    """A normaliser at work on one rollout. The normaliser itself changes only once that is complete."""

    def __init__(self, normalizer: Normalizer, tree: Tree) -> None:
        if not isinstance(normalizer, Normalizer):
            raise TypeError(f"normalizer must be a shmvec.Normalizer or None, not {normalizer!r}")
        self._normalizer = normalizer
        self._clip = normalizer.clip or math.inf
        #: Those that are normalised, by their index in the tree.
        self.leaves = {
            index: leaf
            for index, leaf in enumerate(tree.leaves)
            if normalizer.observations and leaf.dtype is not None and leaf.dtype.kind == "f"
        }
        if normalizer.observations and not self.leaves:
            raise ValueError(
                "only floating-point observations are normalised, and this space has none; "
                "use Normalizer(observations=False)"
            )
        known, self._returns = normalizer._statistics
        shapes = {leaf.path: leaf.shape for leaf in self.leaves.values()}
        if known and (known_shapes := {path: stats.mean.shape for path, stats in known.items()}) != shapes:
            raise ValueError(
                f"the normaliser is for {_describe(known_shapes)}, but the envs have {_describe(shapes)}; "
                "use a new one"
            )
        stats = {i: known.get(leaf.path, RunningStats.empty(leaf.shape)) for i, leaf in self.leaves.items()}
        self.is_new = not known  #: Whether it has seen no observation yet.
        self._counted = -1, stats  # The last turn counted, and the result: one store changes both.

    def count(self, turn: int, columns: Sequence[Array], env_ids: Array) -> None:
        """Add observations, a column [n, ...] for each leaf, unless those of this turn are in already."""
        last, stats = self._counted
        if turn > last and not self._normalizer.frozen:
            updated = {}
            for index, leaf in self.leaves.items():
                try:
                    updated[index] = stats[index].updated(columns[index])
                except NotFiniteError as error:
                    raise _not_finite_error(env_ids[error.row], leaf.name, error) from None
            self._counted = turn, updated

    def scale(self, index: int, batch: Array) -> Array:
        return self._counted[1][index].normalize(batch, self._clip)

    def finish(self, rewards: Array, ended: Array, discounted: Array) -> tuple[Array, Array]:
        """Scale a rollout's rewards [T, N], all alike, and hand the statistics to the normaliser.

        `discounted` [N] are the returns of the running episodes before it. Those after it come second.
        """
        normalizer, stats = self._normalizer, self._returns
        if normalizer.rewards:
            returns, kept = np.empty(rewards.shape), np.where(ended, 0.0, normalizer.gamma)
            if not (finite := np.isfinite(rewards)).all():
                t, env = np.argwhere(~finite)[0]
                raise _not_finite_error(env, "the reward", f"it is {rewards[t, env]}, which cannot be scaled")
            for t in range(len(rewards)):
                discounted = np.add(discounted, rewards[t], out=returns[t]) * kept[t]
            if not normalizer.frozen:
                try:
                    stats = stats.updated(returns)
                except NotFiniteError as error:
                    raise _not_finite_error(
                        error.row % len(discounted), "the discounted return", error
                    ) from None
            rewards = np.clip(rewards / math.sqrt(stats.var + EPSILON), -self._clip, self._clip)
        if not normalizer.frozen:
            obs = {leaf.path: self._counted[1][index] for index, leaf in self.leaves.items()}
            normalizer._statistics = Statistics(obs, stats)
        return rewards, discounted


def _checked_clip(clip: Any) -> float | None:
    if clip is not None and not (isinstance(clip, numbers.Real) and float(clip) > 0):
        raise ValueError(f"clip must be a positive number, or None for no limit, not {clip!r}")
    return None if clip in (None, math.inf) else float(clip)


def _not_finite_error(env: Any, name: str, why: object) -> ValueError:
    return ValueError(f"env {env}: {name}: {why}; call reset to drop the unfinished rollout")


def _describe(shapes: Mapping[tuple[Any, ...], tuple[int, ...]]) -> str:
    names = {"".join(f"[{key!r}]" for key in path): shape for path, shape in shapes.items()}
    return " and ".join(f"observation{name} of shape {shape}" for name, shape in names.items()) or "none"


def _replaced(value: Any, path: tuple[Any, ...], function: Callable[[Array], Array]) -> Any:
    """A nested value with `function` applied to its leaf at `path`."""
    if not path:
        return function(as_array(value))
    parts: Any = dict(value) if isinstance(value, Mapping) else list(value)
    parts[path[0]] = _replaced(value[path[0]], path[1:], function)
    return parts if isinstance(value, Mapping) else tuple(parts)


def _plain(stats: RunningStats) -> dict[str, Any]:
    count, shape = stats.count, list(stats.mean.shape)
    mean, squares = stats.mean.ravel().tolist(), stats.squares.ravel().tolist()
    return {"count": count, "shape": shape, "mean": mean, "squares": squares}


def _parsed(entry: Mapping[str, Any], shape: tuple[int, ...] | None = None) -> RunningStats:
    shape = tuple(entry["shape"]) if shape is None else shape
    mean, squares = (np.array(entry[name], np.float64).reshape(shape) for name in ("mean", "squares"))
    if type(count := entry["count"]) is not int or not 0 <= count < 1 << 62:
        raise ValueError(f"the count is {count!r}")
    if not (np.isfinite(mean).all() and np.isfinite(squares).all() and (squares >= 0).all()):
        raise ValueError("a mean or a variance is impossible")
    return RunningStats(count, mean, squares)
