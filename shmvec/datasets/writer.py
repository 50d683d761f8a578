"""Appends episodes to a dataset, so that a crash at any moment leaves a whole one."""

import fcntl
import io
import os
import re
import shutil
from collections.abc import Hashable, Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

from gymnasium import Space

from shmvec.buffers.tree import Tree, shape_of
from shmvec.datasets import episodes, files, spaces
from shmvec.datasets.files import h5py
from shmvec.datasets.fragment import Fragment
from shmvec.errors import DatasetError, UsageError
from shmvec.ipc.descriptors import Descriptor


class DatasetWriter:
    """Joins fragments into episodes, and appends those to a Minari dataset.

    A crash loses no episode that was reported as written: each `write` makes a new file, and commits it by
    replacing the metadata.

    Args:
        path: The dataset's folder, which is made if need be. A dataset that is there must have been written
            by shmvec with the same spaces, and be open in no other writer; else this is a `DatasetError`.
        observation_space, action_space: Those of one env: Box, Discrete, MultiDiscrete, MultiBinary or Text,
            in any Tuples and Dicts whose keys are strings without a slash.
        infos: Whether to store infos. They may hold None, numbers, strings, bytes and numpy values, in any
            lists, tuples, sets and dicts.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        observation_space: Space[Any],
        action_space: Space[Any],
        *,
        infos: bool = True,
    ) -> None:
        self.path = Path(path).absolute()
        self._data, self._infos = self.path / "data", infos
        self._trees = Tree(shape_of(observation_space), "obs"), Tree(shape_of(action_space), "actions")
        self._unfinished: dict[Hashable, list[Fragment]] = {}
        self._writes = 0  # Calls of `write` that took effect.
        given = {"observation_space": observation_space, "action_space": action_space}
        for name, space in given.items():
            episodes.check_space(space, name)
        self._data.mkdir(parents=True, exist_ok=True)
        self._lock = Descriptor.open(os.open, self._data / "writer.lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            self._take_lock()
            self._metadata = self._resume(given) if self._exists() else self._create(given)
        except BaseException:
            self._lock.close()
            raise
        self._closed = False

    @property
    def episodes_written(self) -> int:
        """How many episodes the dataset holds on the disk, those of earlier writers included."""
        return int(self._metadata["total_episodes"])

    def write(self, fragments: Fragment | Iterable[Fragment]) -> int:
        """Store the episodes that end in these fragments, and keep a copy of the other steps until theirs do.

        A call that raises has changed nothing. After `close` it is a `UsageError`.

        Args:
            fragments: One `Fragment` or several. Their extras must be arrays of numbers, in any tuples and
                dicts, under names without a slash. What `Fragment.concat` has joined is taken too, unless it
                is of several agents or policies: it then no longer tells whose each step is.

        Returns:
            `episodes_written`.
        """
        if self._closed:
            raise UsageError(f"the writer of {self.path} is closed")
        unfinished, ended = dict(self._unfinished), []
        for fragment in [fragments] if isinstance(fragments, Fragment) else fragments:
            if not isinstance(fragment, Fragment):
                raise TypeError(f"write takes Fragments, not a {type(fragment).__name__}")
            for tree, columns in zip(self._trees, (fragment.obs, fragment.actions), strict=True):
                episodes.check_columns(tree, columns, len(fragment))
            for piece in _split(episodes.prepare(fragment, self._infos)):
                pieces = unfinished.pop(source := _source(piece), [])
                if pieces and not _continues(pieces[-1], piece):  # Its worker failed, say.
                    ended.append(pieces)
                    pieces = []
                if _ends(piece):
                    ended.append([*pieces, piece])
                else:
                    unfinished[source] = [*pieces, piece]
        metadata = self._commit(ended)
        # Until these stores, the same call may be made again: it writes over what this one has written.
        self._metadata, self._unfinished, self._writes = metadata, unfinished, self._writes + 1
        return self.episodes_written

    def close(self) -> None:
        """Store the unfinished episodes as truncated ones, and let other writers in."""
        ended, self._unfinished, self._closed = list(self._unfinished.values()), {}, True
        try:
            self._metadata = self._commit(ended)
        finally:
            self._lock.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _take_lock(self) -> None:
        try:
            fcntl.flock(self._lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise DatasetError(
                f"another writer has {self.path} open; close it, or give each its own folder", self.path
            ) from None

    def _exists(self) -> bool:
        """Whether there is more than a writer leaves that is killed while it creates the dataset."""
        shards = self._data / files.SHARDS
        if (self._data / files.METADATA).exists() or any(shards.glob("*.hdf5")):
            return True
        return (self._data / files.INDEX).exists() and not shards.exists()

    def _create(self, given: dict[str, Space[Any]]) -> dict[str, Any]:
        metadata: dict[str, Any] = {name: spaces.dumps(space) for name, space in given.items()}
        metadata |= {
            "dataset_id": _dataset_id(self.path),
            "minari_version": files.minari.__version__,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "total_episodes": 0,
            "total_steps": 0,
            "dataset_size": 0.0,  # Of the shards, in MB.
        }
        (self._data / files.SHARDS).mkdir(exist_ok=True)
        with files.replacing(self._data / files.INDEX) as temporary:
            h5py.File(temporary, "w", libver=files.LIBVER).close()
        files.write_metadata(self._data, metadata)
        files.flush(self.path)
        files.flush(self.path.parent)
        return metadata

    def _resume(self, given: dict[str, Space[Any]]) -> dict[str, Any]:
        metadata = files.read_metadata(self._data)
        if "shmvec" not in metadata:
            raise DatasetError(f"{self.path} was not written by shmvec; write to a new folder", self.path)
        for name, space in given.items():
            # Release 0.1.0 stored Minari's own JSON, in which every Discrete is int64.
            if metadata[name] not in (spaces.dumps(space), files.serialize_space(space)):
                raise DatasetError(f"{self.path} holds another {name}; write to a new folder", self.path)
        committed = set(files.read_index(self._data, metadata["total_episodes"]))
        for shard in (self._data / files.SHARDS).glob("*.hdf5"):
            if f"{files.SHARDS}/{shard.name}" not in committed:
                shard.unlink()
        if "dataset_size" not in metadata:  # Nor did it store this, without which `minari list` fails.
            metadata["dataset_size"] = sum((self._data / shard).stat().st_size for shard in committed) / 1e6
            files.write_metadata(self._data, metadata)
        return metadata

    def _commit(self, ended: list[list[Fragment]]) -> dict[str, Any]:
        """Store these episodes, and return the metadata that counts them."""
        if not ended:
            return self._metadata
        first, steps, content = self.episodes_written, 0, io.BytesIO()
        names = [f"episode_{first + offset}" for offset in range(len(ended))]
        with h5py.File(content, "w", libver=files.LIBVER) as file:
            for offset, (name, pieces) in enumerate(zip(names, ended, strict=True)):
                episodes.store(file.create_group(name), first + offset, Fragment.concat(pieces))
                steps += sum(map(len, pieces))
        shard = files.shard_name(first, content.getbuffer())
        with files.replacing(self._data / shard) as temporary:
            temporary.write_bytes(content.getbuffer())
        with files.replacing(self._data / files.INDEX) as temporary:
            shutil.copyfile(self._data / files.INDEX, temporary)
            with h5py.File(temporary, "a", libver=files.LIBVER, locking=False) as index:
                for stale in range(first, len(index)):  # Linked by a writer that never committed them.
                    del index[f"episode_{stale}"]
                for name in names:
                    index[name] = h5py.ExternalLink(shard, name)
        added = {
            "total_episodes": len(ended),
            "total_steps": steps,
            "dataset_size": len(content.getbuffer()) / 1e6,
        }
        metadata = self._metadata | {key: self._metadata[key] + more for key, more in added.items()}
        files.write_metadata(self._data, metadata)
        return metadata


def _dataset_id(path: Path) -> str:
    """Minari lists a dataset only if its id is its path from Minari's root folder."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", os.path.expanduser("~/.minari/datasets"))).absolute()
    inside = root in path.parents
    name = re.sub(r"[^-\w/]", "_", str(path.relative_to(root)) if inside else path.name)
    return name if re.fullmatch(r".+-v\d+", name) else f"{name}-v0"


def _split(fragment: Fragment) -> list[Fragment]:
    pieces = list(fragment.split())
    episodes_met: dict[int, list[Fragment]] = {}
    for piece in pieces:
        episodes_met.setdefault(piece.episode_ids.item(0), []).append(piece)
    for number, met in episodes_met.items():
        if any(b.t[0] <= a.t[-1] and not _ends(a) for a, b in pairwise(met)):
            raise ValueError(
                f"the fragment has overlapping steps of the unfinished episode {number}, as from several "
                "agents, and does not tell whose they are; write fragments before Fragment.concat joins them"
            )
    return pieces


def _source(piece: Fragment) -> Hashable:
    """What the pieces of one episode have in common. `Fragment.concat` may have erased the indices."""
    place = piece.worker_index, piece.vector_index
    return place, piece.agent_id, piece.policy_id, piece.episode_ids.item(0) if -1 in place else None


def _ends(piece: Fragment) -> bool:
    return bool(piece.terminated[-1] or piece.truncated[-1])


def _continues(before: Fragment, after: Fragment) -> bool:
    return bool(before.episode_ids[-1] == after.episode_ids[0] and before.t[-1] + 1 == after.t[0])
