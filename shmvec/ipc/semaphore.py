"""The second part of every wait: a POSIX semaphore."""

import _signal
import contextlib
import errno
import signal

import posix_ipc
from posix_ipc import BusyError as BusyError

from shmvec.errors import ShmvecError
from shmvec.ipc import linux
from shmvec.ipc.segment import fresh_name

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_DEFERRED = tuple(int(number) for number in signal.valid_signals() - _FAULTS)


def unlink_semaphore(name: str) -> None:
    with contextlib.suppress(posix_ipc.ExistentialError):
        posix_ipc.unlink_semaphore(name)


class Semaphore:
    """A wake-up call and a memory fence. What happened is always read from a counter, so a token
    that is lost or left over costs time and nothing else."""

    def __init__(self, name: str | None = None, *, create: bool = False) -> None:
        """Create a semaphore that only this user can open, or open the one called `name` unless `create`."""
        self.name = name or fresh_name()
        flags = posix_ipc.O_CREX if create or not name else 0
        try:
            self._handle = posix_ipc.Semaphore(self.name, flags, mode=0o600)
        except (OSError, posix_ipc.Error) as error:
            if "files open" in str(error):  # posix_ipc sets no errno.
                raise OSError(errno.EMFILE, str(error)) from error
            raise ShmvecError(
                f"cannot open a semaphore ({error}): {linux.SHM_DIR} must be writable, shared by all "
                "processes of the pool, and have 8 KiB free for each worker"
            ) from error
        self.post = self._handle.release
        self.acquire = self._handle.acquire  #: For the hot path: `acquire(0)` raises BusyError.

    def take(self, timeout: float = 0) -> bool:
        """Take a token, waiting up to `timeout` seconds. A signal ends the wait early."""
        try:
            self._handle.acquire(timeout)
        except (BusyError, posix_ipc.SignalError):
            return False
        return True

    def take_interruptibly(self, timeout: float) -> bool:
        """As `take`, but an exception from a signal handler gets through, once the wait is over.

        posix_ipc discards what a handler raises during its wait, so signals are held back for
        that long. The `signal` module's wrapper will not do: it is Python code, so a handler
        could raise in it before the mask is restored.
        """
        mask = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
        try:
            _signal.pthread_sigmask(signal.SIG_BLOCK, _DEFERRED)
            return self.take(timeout)
        finally:
            _signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def close(self) -> None:
        with contextlib.suppress(posix_ipc.ExistentialError):
            self._handle.close()

    def __del__(self) -> None:
        if hasattr(self, "_handle"):  # posix_ipc would keep it mapped.
            self.close()
