"""Shared memory that has no name, so nothing can outlive its users or be opened by others."""

import contextlib
import os
import secrets
import time
from operator import attrgetter
from pathlib import Path

import posix_ipc

from shmvec.errors import ShmvecError
from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.holder import later
from shmvec.ipc.mapping import Mapping

_SURELY_FITS = 1 << 20
_STALE_SECONDS = 600


def fresh_name() -> str:
    return f"/shmvec-{secrets.token_hex(8)}"


def sweep_names() -> None:
    """Remove this user's old names. One lasts for milliseconds, unless its maker is killed just then."""
    for prefix in "", "sem.":
        for path in Path(linux.SHM_DIR).glob(f"{prefix}shmvec-{'[0-9a-f]' * 16}"):
            with contextlib.suppress(OSError):
                status = path.lstat()
                if status.st_uid == os.geteuid() and time.time() - status.st_mtime > _STALE_SECONDS:
                    path.unlink()


class Segment:
    """A mapping, and the descriptor by which it is passed to another process."""

    def __init__(self, descriptor: Descriptor) -> None:
        self.descriptor = descriptor
        self.memory = Mapping(descriptor)

    @classmethod
    def create(cls, size: int, purpose: str) -> "Segment":
        """Allocate `size` zeroed bytes; `purpose` names them if they cannot be had."""
        size = max(size, 1)
        if size > _SURELY_FITS and size > linux.available_memory():
            raise _too_large(size, purpose)
        descriptor = _in_shm(size)
        if descriptor is None:
            descriptor = linux.anonymous_file()
            try:
                linux.reserve(descriptor.fileno(), size)
            except OSError as error:
                descriptor.close()
                raise _too_large(size, purpose) from error
        return cls(descriptor)


def _too_large(size: int, purpose: str) -> ShmvecError:
    return ShmvecError(
        f"{purpose} needs {size:,} bytes of memory, and {linux.available_memory():,} are free; "
        "use fewer envs, smaller observations or a shorter horizon"
    )


def _in_shm(size: int) -> Descriptor | None:
    """A POSIX segment, or None if it would take over half of what /dev/shm has left.

    The other half is for semaphores, which can live nowhere else, and for other programs.
    """
    name = fresh_name()
    try:
        disk = os.statvfs(linux.SHM_DIR)
        if 2 * size > disk.f_bavail * disk.f_frsize - _SURELY_FITS:
            return None
        shared = later(posix_ipc.SharedMemory, name, posix_ipc.O_CREX, 0o600)
        (descriptor,) = Descriptor.collect(map(attrgetter("fd"), shared), 1)
    except (OSError, posix_ipc.Error):
        return None
    finally:
        try:  # noqa: SIM105 (contextlib.suppress is Python code, in which a handler could run.)
            posix_ipc.unlink_shared_memory(name)
        except (OSError, posix_ipc.Error):
            pass
    try:
        linux.reserve(descriptor.fileno(), size)
    except OSError:
        descriptor.close()
        return None
    return descriptor
