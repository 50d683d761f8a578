"""A fresh Python process whose id no interrupt can lose.

`subprocess.Popen` will not do. A KeyboardInterrupt just after its fork drops the id, which leaves a
zombie, and one inside `poll` leaves a lock held for good.
"""

import contextlib
import functools
import os
import signal
import sys
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

#: Where the process finds the descriptor that it is passed.
PASSED_FD = 3

# For each child that has not been reaped, the function that does so once its handle has gone.
_reapers: dict[weakref.ref["OwnChild"], Callable[[], None]] = {}
os.register_at_fork(after_in_child=_reapers.clear)


class OwnChild:
    """A child of this process. Its names are those of `multiprocessing.Process`."""

    pid: int

    def __init__(self) -> None:
        self._unreaped: list[int] = []
        self._if_abandoned(functools.partial(reap, self._unreaped))

    @property
    def exitcode(self) -> int | None:
        """Looking does not reap it, so the id stays its own until `close`."""
        try:
            status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:  # The user's program reaps all children, or ignores SIGCHLD.
            self._unreaped.clear()
            return 0
        if status is None:
            return None
        return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status

    def close(self) -> None:
        reap(self._unreaped)
        _reapers.pop(weakref.ref(self), None)

    def _if_abandoned(self, reaper: Callable[[], None]) -> None:
        _reapers[weakref.ref(self, reap_abandoned)] = reaper


class Interpreter(OwnChild):
    """It leads a process group of its own."""

    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str], fd: int) -> None:
        super().__init__()
        actions = [(os.POSIX_SPAWN_DUP2, fd, PASSED_FD), (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        command = [sys.executable, *arguments]
        spawn = functools.partial(os.posix_spawn, command[0], command, file_actions=actions, setpgroup=0)
        self._unreaped.extend(map(spawn, [environ]))  # All in C, so no handler runs before the id is stored.
        self.pid = self._unreaped[0]


def reap_abandoned(_: object = None) -> None:
    """Reap the children whose start an interrupt cut short.

    This runs when such a handle is collected, where a second interrupt can end it unseen. So the owner of
    the processes calls it again whenever it ends some.
    """
    for reference, reaper in _reapers.copy().items():
        if reference() is None:
            with contextlib.suppress(TimeoutError):  # The next call tries again.
                reaper()
                _reapers.pop(reference, None)


def reap(unreaped: list[int]) -> None:
    """One that still runs has been abandoned halfway through its start, and is killed."""
    for pid in unreaped:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                os.kill(pid, signal.SIGKILL)
                deadline = time.monotonic() + 1
                while os.waitpid(pid, os.WNOHANG)[0] == 0 and time.monotonic() < deadline:
                    time.sleep(0.002)
    unreaped.clear()
