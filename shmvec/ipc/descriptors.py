"""Descriptors that have one owner, and that a forked child does not keep."""

import contextlib
import errno
import os
import resource
import weakref
from collections.abc import Iterator
from typing import Protocol

from shmvec.errors import ShmvecError


class _Closable(Protocol):
    def close(self) -> None: ...


_private: weakref.WeakSet[_Closable] = weakref.WeakSet()


def keep_from_forks(handle: _Closable) -> None:
    """Close `handle` in every child forked from now on, so that none can hold a connection open."""
    _private.add(handle)


def _close_private() -> None:
    for handle in list(_private):
        handle.close()


os.register_at_fork(after_in_child=_close_private)


class Descriptor:
    """Owns a file descriptor, which it closes once: on request, when collected, or in a forked child."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        keep_from_forks(self)

    def fileno(self) -> int:
        return self._fd

    def detach(self) -> int:
        fd, self._fd = self._fd, -1
        return fd

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self.detach())

    __del__ = close


@contextlib.contextmanager
def explain_shortage() -> Iterator[None]:
    """Turn running out of descriptors into an error that says what to do."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ETOOMANYREFS):
            raise
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        raise ShmvecError(
            f"out of file descriptors: the limit is {limit}, and a pool needs about 16 plus 8 for each "
            "worker; raise the limit (ulimit -n) or lower num_workers"
        ) from error
