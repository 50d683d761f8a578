"""The members that every class with a `Stepper` shares."""

import os
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from shmvec.stepping.stepper import Stepper
from shmvec.stepping.trace import MAX_EVENTS, tracing


class StepperOwner:
    """Gives a class `worker_pids`, `stats`, `trace`, `close` and the `with` statement."""

    _stepper: Stepper

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker; empty with `num_workers=0`."""
        return self._stepper.worker_pids

    def stats(self) -> dict[str, Any]:
        """Counters since construction. They can be read from any thread, and after `close`.

        Returns:
            A new dict with "steps" (of all envs), "restarts", "control_bytes" (what did not travel by shared
                memory), "accelerated" (the sorted class names of the layers that were accelerated as the envs
                were built) and "workers". That is a list with a dict for each worker, of its "pid", "envs" (a
                count), "steps", "jobs", "busy_seconds" and "restarts".
        """
        accelerated = {name for spec in self._stepper.specs for name in getattr(spec, "accelerated", ())}
        return self._stepper.group.stats() | {"accelerated": sorted(accelerated)}

    def trace(
        self, path: str | os.PathLike[str], *, max_events: int = MAX_EVENTS
    ) -> AbstractContextManager[None]:
        """A context manager that records each worker's steps, resets and waits, as a timeline for Perfetto.

        The file is written when the `with` block ends, even by an exception. Starting a second trace inside
        the first is a `UsageError`.

        Args:
            path: The JSON file to write. It is opened at the start, so a bad path fails at once.
            max_events: How many events to keep, shared equally among the workers. The newest are kept.
        """
        return tracing(self._stepper, path, max_events)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers.

        It can be repeated, and arrays that were returned stay valid.
        """
        self._stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
