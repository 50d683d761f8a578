"""The option `input`: sources of fragments other than the set's envs."""

import dataclasses
import math
import numbers
import os
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shmvec.datasets.fragment import Fragment, leaf_names
from shmvec.errors import DatasetError, UsageError
from shmvec.policy.randomness import derive_seed
from shmvec.workerset.settings import Settings, Spaces, alike

if TYPE_CHECKING:
    from shmvec.datasets.reader import DatasetReader

SAMPLER = "sampler"

#: Given how many fragments live sampling would bring, it gives some in their place.
Source = Callable[[int], list[Fragment]]


class Inputs:
    """The sources of a set, and the draw between them."""

    def __init__(self, given: Any, settings: Settings, shuffle: bool) -> None:
        mix = given if isinstance(given, Mapping) else {None: 1}
        weights = list(mix.values())
        if not (
            all(isinstance(w, numbers.Real) and 0 <= float(w) < math.inf for w in weights) and any(weights)
        ):
            raise ValueError(
                f"the weights in input must be numbers of at least 0, not all 0, but are {weights}"
            )
        self._settings, self._shuffle = settings, shuffle
        self._generator = np.random.default_rng(derive_seed(settings.seed, "input"))
        self._readers: list[DatasetReader] = []
        self._sources = [self._open(each) for each in (mix if mix is given else [given])]
        self._chances = np.array(weights, np.float64) / sum(weights)
        self.live = any(source is None and w for source, w in zip(self._sources, weights, strict=True))

    def draw(self) -> Source | None:
        """The source of the next sample; None for the envs."""
        if len(self._sources) == 1:
            return self._sources[0]
        return self._sources[self._generator.choice(len(self._sources), p=self._chances)]

    def spaces(self) -> Spaces:
        """Those of the policies that the datasets are for."""
        return {
            _policy_of(r[0], self._settings): (r.observation_space, r.action_space) for r in self._readers
        }

    def check(self, spaces: Spaces) -> None:
        for reader in self._readers:
            from shmvec.datasets.spaces import widened  # Only now, since it loads Minari.

            found = reader.observation_space, reader.action_space
            wanted = spaces.get(policy_id := _policy_of(reader[0], self._settings))
            if wanted is None or not alike(map(widened, found), map(widened, wanted)):
                raise DatasetError(
                    f"{reader.path} is for policy {policy_id!r} with the spaces {found}, but this set has "
                    f"{wanted or 'no such policy'}",
                    reader.path,
                )

    def _open(self, source: Any) -> Source | None:
        if isinstance(source, str) and source == SAMPLER:
            return None
        if callable(source) or isinstance(source, Iterator):
            return lambda _: _ask(source)
        paths = source if isinstance(source, list | tuple) else [source]
        if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise TypeError(
                f'input must be "{SAMPLER}", a path, a list of paths, a function or an iterator that gives '
                f"fragments, or a dict of those to their weights, not {source!r}"
            )
        readers = [reader for path in paths for reader in _open_datasets(Path(path))]
        self._readers += readers
        return _Replay(readers, self._settings, self._generator.spawn(1)[0] if self._shuffle else None)


def _open_datasets(path: Path) -> "list[DatasetReader]":
    """The dataset at `path`, or those in it."""
    from shmvec.datasets.reader import DatasetReader

    inner = [] if (path / "data").is_dir() else sorted(data.parent for data in path.glob("*/data/"))
    if readers := [reader for folder in inner or [path] if len(reader := DatasetReader(folder))]:
        return readers
    raise DatasetError(f"{path} holds no episode yet", path)


def _policy_of(episode: Fragment, settings: Settings) -> Hashable:
    return next(iter(settings.policies)) if len(settings.policies) == 1 else episode.policy_id


def _ask(reader: Any) -> list[Fragment]:
    try:
        given = reader() if callable(reader) else next(reader)
    except StopIteration:
        raise UsageError(f"the input {reader!r} has run out") from None
    fragments = list(given) if isinstance(given, Sequence) else [given]
    if not all(isinstance(fragment, Fragment) for fragment in fragments):
        raise TypeError(f"the input {reader!r} must give a Fragment or a list of them, not {given!r:.200}")
    return fragments


class _Replay:
    """The episodes of some datasets, each once in a pass and without end, cut as the workers cut theirs."""

    def __init__(
        self, readers: "list[DatasetReader]", settings: Settings, generator: np.random.Generator | None
    ) -> None:
        self._readers, self._settings, self._generator = readers, settings, generator
        self._due: list[tuple[DatasetReader, int]] = []
        self._held: dict[Hashable, list[Fragment]] = {}
        self._ready: deque[Fragment] = deque()

    def __call__(self, count: int) -> list[Fragment]:
        while len(self._ready) < count:
            self._cut(self._next_episode())
        return [self._ready.popleft() for _ in range(count)]

    def _next_episode(self) -> Fragment:
        if not self._due:
            self._due = [(reader, k) for reader in self._readers for k in range(len(reader))][::-1]
            if self._generator is not None:
                self._generator.shuffle(self._due)
        reader, number = self._due.pop()
        episode = reader[number]
        return dataclasses.replace(episode, policy_id=_policy_of(episode, self._settings))

    def _cut(self, episode: Fragment) -> None:
        length = self._settings.fragment_length
        kind = episode.policy_id, episode.agent_id, frozenset(leaf_names(episode.extras))
        held = self._held.setdefault(kind, [])
        held.append(episode)
        if (total := sum(map(len, held))) < length:
            return
        joined = Fragment.concat(held)
        held.clear()
        if self._settings.batch_mode == "complete_episodes":
            self._ready.append(joined)
            return
        self._ready += (joined[stop - length : stop] for stop in range(length, total + 1, length))
        if rest := total % length:
            held.append(joined[-rest:])
