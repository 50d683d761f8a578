"""Running normalisation of observations and rewards."""

import difflib
import functools
import hashlib
import json
import math
import numbers
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from shmvec.buffers.actions import as_array
from shmvec.buffers.tree import Array
from shmvec.compiled.gae import check_discount
from shmvec.compiled.stats import RunningStats
from shmvec.errors import UsageError

FORMAT, VERSION = "shmvec-normalizer", 2  # Version 2 adds the setting "keys".
_SETTINGS = "observations", "rewards", "gamma", "clip", "frozen"
#: How a checksum begins. A file must match its own; a state dict may have been edited on purpose.
_OF_FILE, _OF_DICT = "shmvec-sha256:", "editable-shmvec-sha256:"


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
        keys: The parts of a Dict or Tuple observation to normalise, so that others, such as an action mask,
            stay as they are. Each is a key, or a tuple of keys that leads further in. None is all of it.
    """

    def __init__(
        self,
        *,
        observations: bool = True,
        rewards: bool = True,
        gamma: float = 0.99,
        clip: float | None = 10.0,
        frozen: bool = False,
        keys: Iterable[Any] | None = None,
    ) -> None:
        for name, flag in ("observations", observations), ("rewards", rewards), ("frozen", frozen):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        self.observations, self.rewards, self.frozen = bool(observations), bool(rewards), bool(frozen)
        self.gamma, self.clip = check_discount("gamma", gamma), _checked_clip(clip)
        self.keys = _checked_keys(keys)
        if self.keys and not observations:
            raise ValueError("keys chooses the observations to normalise, so it needs observations=True")
        self._statistics = Statistics({}, RunningStats.empty())

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"keys": None} | state)  # Release 0.1.0 had none.

    def normalize(self, obs: Any) -> Any:
        """Observations as a policy would see them now. It changes neither them nor the statistics.

        Args:
            obs: One observation or a batch, nested as the space is.

        Returns:
            The same nest, with a new float32 array for each normalised leaf. Other leaves are not copied.

        Raises:
            UsageError: It normalises observations, and has seen none yet.
            ValueError: `obs` lacks a normalised leaf, or has it in another shape.
        """
        if self.observations and not self._statistics.obs:
            raise UsageError("this normaliser has seen no observation; collect a rollout, or load one")
        for path, stats in self._statistics.obs.items():
            try:
                obs = _replaced(obs, path, functools.partial(stats.normalize, clip=self.clip or math.inf))
            except ValueError as error:
                leaf = "".join(f"[{key!r}]" for key in path)
                raise ValueError(f"cannot normalise observation{leaf}: {error}") from None
        return obs

    def state_dict(self) -> dict[str, Any]:
        """Settings and statistics as plain dicts, lists and numbers, for a checkpoint of the caller's.

        Its "checksum" covers both. If you edit them, delete that entry.
        """
        return self._contents(_OF_DICT)

    def _contents(self, prefix: str) -> dict[str, Any]:
        obs, returns = statistics = self._statistics
        settings = {name: _as_python(getattr(self, name)) for name in _SETTINGS}
        if self.keys:
            settings["keys"] = [list(key) if isinstance(key, tuple) else key for key in self.keys]
        return {
            "format": FORMAT,
            # Between two required entries, so that one cut cannot remove it and reach the values too.
            "checksum": prefix + self._checksum(statistics),
            "version": VERSION if self.keys else 1,  # So that older releases read all that they can.
            "settings": settings,
            "observations": [
                {"path": list(_as_python(path)), **_plain(stats)} for path, stats in obs.items()
            ],
            "returns": _plain(returns),
        }

    def _checksum(self, statistics: Statistics) -> str:
        """Of the values and not of their text, which an editor may rewrite: 10.0 as 10, or -0.0 as 0."""
        flags = [bool(flag) for flag in (self.observations, self.rewards, self.frozen)]
        layout = [(_as_python(path), stats.count, stats.mean.shape) for path, stats in statistics.obs.items()]
        digest = hashlib.sha256(
            json.dumps([flags, self.keys, layout, statistics.returns.count], default=str).encode()
        )
        numbers: list[Any] = [self.gamma, self.clip or math.inf]
        for stats in *statistics.obs.values(), statistics.returns:
            numbers += stats.mean, stats.squares
        for array in numbers:
            digest.update(np.add(array, 0.0).astype("<f8").tobytes())
        return digest.hexdigest()[:16]

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """A new normaliser with saved settings and statistics.

        Args:
            state: What `state_dict` returned. One that is malformed, or of a newer version, is a
                `ValueError`. One that no longer matches its "checksum" may have been edited on purpose, so
                it loads, with a warning. One without a checksum loads unchecked.
        """
        return cls._restore(state, from_file=False)

    @classmethod
    def _restore(cls, state: Any, from_file: bool) -> Self:
        if not isinstance(state, Mapping) or state.get("format") != FORMAT:
            raise ValueError(f'it is not a saved normaliser: its "format" is not "{FORMAT}"')
        if (version := state.get("version")) not in (1, VERSION):
            raise ValueError(
                f"the normaliser has version {version!r}, but this shmvec reads up to {VERSION}; "
                "upgrade shmvec"
            )
        try:
            names = _SETTINGS if version == 1 else (*_SETTINGS, "keys")
            normalizer = cls(**{name: state["settings"][name] for name in names})
            obs = {tuple(_as_python(entry["path"])): _parsed(entry) for entry in state["observations"]}
            normalizer._statistics = Statistics(obs, _parsed(state["returns"], shape=()))
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the saved normaliser is damaged: {error!r}") from None
        stored, actual = _stored_checksum(state), normalizer._checksum(normalizer._statistics)
        if stored not in (None, _OF_FILE + actual, _OF_DICT + actual):
            problem = (
                "the saved normaliser does not match its checksum, so it is damaged or was edited; "
                'if the edit is yours, delete the entry "checksum"'
            )
            if from_file and not str(stored).startswith(_OF_DICT):
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=3)
        return normalizer

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings and statistics as JSON, with a checksum.

        Args:
            path: The file, in a folder that exists. It is replaced atomically, so a crash leaves the old or
                the new.
        """
        text, target = json.dumps(self._contents(_OF_FILE), allow_nan=False), Path(path).resolve()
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
            path: The file. One that is damaged, or of a newer version, is a `ValueError`. It may be
                reformatted; to change its values, delete its "checksum". A file without one loads unchecked.
            frozen: Whether the result is frozen. None keeps the saved setting.
        """
        try:
            state = json.loads(Path(path).read_bytes(), parse_float=_number)
            normalizer = cls._restore(state, from_file=True)
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"{path} is not a saved normaliser, or is damaged: {error}") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
        if frozen is not None:
            normalizer.frozen = frozen
        return normalizer


def _number(text: str) -> float:
    """Some programs write every number with a point, counts and shapes too."""
    return int(text[:-2]) if text.endswith(".0") and text != "-0.0" else float(text)


def _stored_checksum(state: Mapping[str, Any]) -> str | None:
    """Found by likeness, so that damage to the entry's own name does not turn the check off."""
    usual = f"checksum {_OF_FILE}"
    for name, value in state.items():
        entry = f"{name} {value if isinstance(value, str) else ''}"[: len(usual)]
        if name == "checksum" or difflib.SequenceMatcher(None, entry, usual).ratio() > 0.6:
            return str(value)
    return None


def _checked_clip(clip: Any) -> float | None:
    if clip is not None and not (isinstance(clip, numbers.Real) and float(clip) > 0):
        raise ValueError(f"clip must be a positive number, or None for no limit, not {clip!r}")
    return None if clip in (None, math.inf) else float(clip)


def _checked_keys(keys: Any) -> list[Any] | None:
    if keys is None:
        return None
    if not isinstance(keys, Iterable) or isinstance(keys, str):
        raise TypeError(f'keys must be None or a list of keys, such as ["position"], not {keys!r}')
    checked = [_as_python(key) for key in keys]
    if not checked:
        raise ValueError("keys is empty; to normalise no observation, pass observations=False")
    return checked


def _as_python(value: Any) -> Any:
    """A setting, key or path without numpy's scalars, which JSON lacks. Lists become tuples, as keys are."""
    if isinstance(value, list | tuple):
        return tuple(map(_as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def _replaced(value: Any, path: tuple[Any, ...], function: Callable[[Array], Array]) -> Any:
    """A nested value with `function` applied to its leaf at `path`."""
    if not path:
        return function(as_array(value))
    try:
        part = value[path[0]]
        parts: Any = dict(value) if isinstance(value, Mapping) else list(value)
    except (LookupError, TypeError):
        found = f"the keys {list(value)}" if isinstance(value, Mapping) else f"a {type(value).__name__}"
        raise ValueError(f"{path[0]!r} is missing from {found}; pass the whole observation") from None
    parts[path[0]] = _replaced(part, path[1:], function)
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
