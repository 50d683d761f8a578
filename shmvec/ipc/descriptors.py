"""Descriptors that have one owner, that no interrupt can lose, and that a forked child does not keep."""

import contextlib
import errno
import functools
import os
import resource
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, Protocol

from shmvec.errors import ShmvecError
from shmvec.ipc.holder import Holder, fill, later


class _Closable(Protocol):
    def close(self) -> None: ...


_private: set[weakref.ref[_Closable]] = set()  # A WeakSet's callback is Python code, and can drop a Ctrl-C.


def keep_from_forks(handle: _Closable) -> None:
    """Close `handle` in every child forked from now on, so that none can hold a connection open."""
    _private.add(weakref.ref(handle, _private.discard))


def _close_private() -> None:
    for reference in list(_private):
        if (handle := reference()) is not None:
            handle.close()


os.register_at_fork(after_in_child=_close_private)


def keep_standard_streams() -> None:
    """Open /dev/null as any standard stream that is closed. Otherwise shared memory or a socket would get
    its number, and whatever the program prints would be written there."""
    for fd in range(3):
        try:
            os.get_inheritable(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


class Descriptor(Holder[int]):
    """Owns a file descriptor, which it closes once: on request, when collected, or in a forked child."""

    def __init__(self) -> None:
        super().__init__(os.close)
        keep_from_forks(self)

    @classmethod
    def open(cls, opener: Callable[..., int], *args: Any, **kwargs: Any) -> "Descriptor":
        """The descriptor that a built-in function opens."""
        return cls.collect(later(functools.partial(opener, *args, **kwargs)), 1)[0]

    @classmethod
    def pipe(cls) -> list["Descriptor"]:
        """The read end and the write end."""
        return cls.collect(chain.from_iterable(later(os.pipe)), 2)

    @classmethod
    def collect(cls, fds: Iterator[int], most: int) -> list["Descriptor"]:
        """The descriptors that a built-in iterator opens."""
        keep_standard_streams()
        descriptors = [cls() for _ in range(most)]
        fill(descriptors, fds)
        return [descriptor for descriptor in descriptors if descriptor.held]

    def fileno(self) -> int:
        return self.held[0] if self.held else -1

    def detach(self) -> int:
        return self.held.pop()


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
