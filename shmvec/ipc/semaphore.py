"""The second part of every wait: a POSIX semaphore."""

import contextlib
import ctypes
import errno
import os
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat

import posix_ipc

from shmvec.errors import ShmvecError
from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.holder import Holder, fill, later
from shmvec.ipc.mapping import Mapping

#: For how many orders a process that need not sleep may put off taking the tokens, which cost less when taken
#: together. x86 shows one core's stores to another in order. Elsewhere, taking the token is the memory fence.
MOST_UNTAKEN = 100 if os.uname().machine == "x86_64" else 0


def unlink_semaphore(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_semaphore(name)


def while_named(names: Sequence[str], function: Callable[[], None]) -> None:
    """Run `function`, which creates these semaphores in order, and then unlink them whatever happened."""
    # All built in, so no handler runs before the last name is gone.
    unlink_all: Callable[[], object] = partial(list, map(posix_ipc.unlink_semaphore, names))
    try:
        function()
    finally:
        try:  # noqa: SIM105
            unlink_all()
        except posix_ipc.ExistentialError:
            pass


def semaphore_file(name: str) -> Descriptor:
    """With this, a process can post to a semaphore whose name is gone: see `poster`."""
    return Descriptor.open(os.open, linux.semaphore_path(name), os.O_RDWR)


def poster(file: Descriptor) -> Callable[[], object]:
    """A function that posts to the semaphore in a `semaphore_file`."""
    return partial(linux.post_semaphore, ctypes.byref(ctypes.c_char.from_buffer(Mapping(file))))


class Semaphore(Holder[posix_ipc.Semaphore]):
    """A wake-up call and a memory fence. What happened is always read from a counter, so a token
    that is lost or left over costs time and nothing else."""

    def __init__(self, name: str, *, create: bool = False) -> None:
        """Open the semaphore called `name`, or create one that only this user can open."""
        super().__init__(posix_ipc.Semaphore.close)  # Merely dropping it would leave it mapped.
        try:
            fill([self], later(posix_ipc.Semaphore, name, posix_ipc.O_CREX if create else 0, 0o600))
        except (OSError, posix_ipc.Error) as error:
            if "files open" in str(error):  # posix_ipc sets no errno.
                raise OSError(errno.EMFILE, str(error)) from error
            raise ShmvecError(
                f"cannot open a semaphore ({error}): {linux.SHM_DIR} must be writable, shared by all "
                "processes of the pool, and have 8 KiB free for each worker. Mount a tmpfs there (in Docker, "
                f"--tmpfs {linux.SHM_DIR}), or pass num_workers=0"
            ) from error
        self.post = self.held[0].release
        self._acquire = self.held[0].acquire
        # posix_ipc waits by the wall clock, and discards what a signal handler raises meanwhile. So waits go
        # to the C library, which gives the same address to all who open one name.
        again = Holder(linux.close_semaphore)
        fill([again], later(linux.open_semaphore, name.encode(), 0))
        if not again.held[0]:
            again.held.clear()
            raise linux.last_error()
        self._address = ctypes.c_void_p(again.held[0])
        again.close()

    def take(self, timeout: float) -> bool:
        """Take a token, waiting up to `timeout` seconds. A signal ends the wait early."""
        # Once it is closed, the address is no longer mapped.
        return bool(self.held) and linux.wait_for_semaphore(self._address, timeout)

    def take_up_to(self, count: int) -> int:
        """Take tokens that are there already. Returns how many."""
        taken: list[None] = []
        try:  # noqa: SIM105
            taken += map(self._acquire, repeat(0, count))
        except posix_ipc.BusyError:
            pass
        return len(taken)
