"""The clock of every timeout."""

from time import monotonic, process_time

_LONGEST_SLEEP = 0.25  # Waits last 50 ms, and a busy machine may stretch them.


class Stopwatch:
    """Counts the seconds since it was made, less those in which this process was suspended.

    A scheduler suspends a job without telling it. So a long gap between two readings counts only as far as
    this process used CPU time in it. Read it after each short wait.
    """

    def __init__(self) -> None:
        self._seconds, self._read_at = 0.0, monotonic()
        self._cpu: float | None = None  # Asking costs a system call, which most waits never need.

    def elapsed(self) -> float:
        if (gap := monotonic() - self._read_at) > 0.01:
            cpu, self._cpu = self._cpu, process_time()
            self._read_at += gap
            self._seconds += min(gap, _LONGEST_SLEEP + (0 if cpu is None else self._cpu - cpu))
            return self._seconds
        return self._seconds + gap
