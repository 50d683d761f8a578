"""The files of a dataset: how each is checked, and how it is replaced in one step."""

import contextlib
import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shmvec.errors import DatasetError
from shmvec.ipc.descriptors import Descriptor

try:
    import h5py
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.serialization import deserialize_space, serialize_space
except ImportError as error:
    raise ImportError(f"datasets need Minari ({error}): pip install 'minari[hdf5]' pillow") from error

__all__ = ["MinariStorage", "deserialize_space", "h5py", "minari", "serialize_space"]

FORMAT, VERSION = "shmvec-episodes", 1
METADATA, INDEX, SHARDS = "metadata.json", "main_data.hdf5", "shards"
#: From this version on, HDF5 keeps checksums of its own structures.
LIBVER = "v110", "v110"

_SHARD = re.compile(rf"{SHARDS}/\d+-([0-9a-f]{{16}})\.hdf5")
_SEALED = "total_episodes", "total_steps", "observation_space", "action_space", "data_format", "jpeg_encoding"


@contextlib.contextmanager
def blame(file: Path) -> Iterator[None]:
    """Report whatever goes wrong in the block as damage to `file`."""
    try:
        yield
    except (DatasetError, MemoryError, Warning):
        raise
    except ImportError as error:
        error.add_note("To read a dataset, Minari needs: pip install 'minari[hdf5]' pillow")
        raise
    except BlockingIOError as error:
        raise DatasetError(
            f"{file} is locked; wait until the program that writes it is done", file
        ) from error
    except FileNotFoundError as error:
        raise DatasetError(f"{file} is missing", file) from error
    except PermissionError as error:
        raise DatasetError(f"{file} may not be read", file) from error
    except Exception as error:
        exhausted = getattr(error, "errno", None) in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
        problem = "cannot be opened now" if exhausted else "is damaged"
        raise DatasetError(f"{file} {problem}: {error}", file) from error


def read_metadata(data: Path) -> dict[str, Any]:
    """That of any Minari dataset. One of ours has the key "shmvec", and is checked."""
    with blame(file := data / METADATA):
        metadata: dict[str, Any] = json.loads(file.read_bytes())
        if not isinstance(metadata["total_episodes"], int):
            raise ValueError("total_episodes is not an integer")
        if "shmvec" in metadata or (data / SHARDS).exists():
            found = metadata["shmvec"]["format"], metadata["shmvec"]["version"]
            if found != (FORMAT, VERSION):
                raise DatasetError(
                    f"{file} has format {found[0]} version {found[1]}, but this shmvec knows only "
                    f"{FORMAT} version {VERSION}; upgrade shmvec",
                    file,
                )
            if metadata["shmvec"]["checksum"] != _seal(metadata):
                raise ValueError("its checksum does not match")
    return metadata


def write_metadata(data: Path, metadata: dict[str, Any]) -> None:
    ours = {"format": FORMAT, "version": VERSION, "checksum": _seal(metadata)}
    with replacing(data / METADATA) as temporary:
        temporary.write_text(json.dumps(metadata | {"shmvec": ours}))


def read_index(data: Path, count: int) -> list[str]:
    """The shard of each of the first `count` episodes."""
    # From a copy: HDF5 refuses a file that this process, or Minari in it, has open with other settings.
    with blame(file := data / INDEX), h5py.File(io.BytesIO(file.read_bytes()), "r") as index:
        shards = [getattr(index.get(f"episode_{k}", getlink=True), "filename", "") for k in range(count)]
        for k, shard in enumerate(shards):
            if not _SHARD.fullmatch(shard):
                raise ValueError(f"it has no link to episode {k}")
    return shards


def shard_name(first_episode: int, content: Any) -> str:
    return f"{SHARDS}/{first_episode:09d}-{hashlib.sha256(content).hexdigest()[:16]}.hdf5"


def check_shard(file: Path) -> None:
    with blame(file), file.open("rb") as content:
        if not file.stem.endswith(hashlib.file_digest(content, "sha256").hexdigest()[:16]):
            raise ValueError("its checksum does not match")


@contextlib.contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Yields a temporary path to write. That file is then flushed to disk, and atomically replaces `file`."""
    temporary = file.with_name("draft.tmp")
    try:
        yield temporary
        flush(temporary)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)
    flush(file.parent)


def flush(path: Path) -> None:
    with contextlib.closing(Descriptor.open(os.open, path, os.O_RDONLY)) as descriptor:
        os.fsync(descriptor)


def _seal(metadata: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps([metadata[key] for key in _SEALED]).encode()).hexdigest()[:16]
