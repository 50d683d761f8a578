"""Reads the episodes of Minari datasets, ours or anyone's."""

import operator
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from gymnasium import Space

from shmvec.datasets import episodes, files, spaces
from shmvec.datasets.fragment import Fragment
from shmvec.errors import DatasetError


class DatasetReader:
    """The episodes that a Minari dataset had when the reader was made, as a sequence of `Fragment`s.

    It has `len`, iteration and integer indices, negative ones too. Each episode is read on demand, into new
    arrays. No file stays open, and a writer may run beside it. A missing or damaged file is a
    `DatasetError`, whose `path` names it, at the latest when it is read.

    In a dataset that Minari itself wrote, `weights_version` is -1, numbers in infos are numpy scalars, and an
    info that has no value for each step is left out, with a warning. Such a dataset has no checksums, so only
    damage that stops Minari shows.

    Args:
        path: The dataset's folder, which holds the folder "data". The attribute is an absolute `Path`.

    Attributes:
        observation_space, action_space: Those of the dataset. Dict observations and actions have their
            space's key order.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self._data = self.path / "data"
        if not self._data.is_dir():
            raise DatasetError(f"there is no dataset at {self.path}: it has no folder 'data'", self.path)
        metadata = files.read_metadata(self._data)
        self._count: int = metadata["total_episodes"]
        self._shards = files.read_index(self._data, self._count) if "shmvec" in metadata else None
        self._checked: dict[Path, tuple[int, int]] = {}
        self._hdf5 = metadata.get("data_format") == "hdf5"
        if self._hdf5:
            with files.blame(self._data / files.INDEX):
                (self._data / files.INDEX).stat()
        with files.blame(self._data / files.METADATA):
            self._storage = files.MinariStorage.read(self._data)
            self.observation_space = self._space(metadata, "observation_space")
            self.action_space = self._space(metadata, "action_space")

    def __fspath__(self) -> str:
        """So that a reader is accepted wherever the path of a dataset is."""
        return str(self.path)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Fragment]:
        return (self[number] for number in range(self._count))

    def __getitem__(self, index: int) -> Fragment:
        if not -self._count <= operator.index(index) < self._count:
            raise IndexError(f"there is no episode {index}: {self.path} has {self._count}")
        number, about = int(index) % self._count, None
        if self._shards is not None:
            self._check(self._data / self._shards[number])
        with files.blame(self._data / (files.INDEX if self._hdf5 else str(number))):
            if self._shards is not None:
                (attributes,) = self._storage.get_episode_metadata([number])
                about = attributes["shmvec"]
            (found,) = self._storage.get_episodes([number])
            return episodes.restore(found, about, self.observation_space, self.action_space)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        """There is nothing to release."""

    def _space(self, metadata: dict[str, Any], name: str) -> Space[Any]:
        """Where none is stored, Minari has taken it from the env."""
        return spaces.loads(metadata[name]) if name in metadata else getattr(self._storage, name)

    def _check(self, shard: Path) -> None:
        """Before HDF5 sees it, which trusts what it reads; and again only if the file has changed."""
        with files.blame(shard):
            status = shard.stat()
        if self._checked.get(shard) != (mark := (status.st_size, status.st_mtime_ns)):
            files.check_shard(shard)
            self._checked[shard] = mark
