"""What every class that owns an engine offers."""

import os
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

from shmvec.stepping.stepper import Stepper
from shmvec.stepping.trace import MAX_EVENTS, tracing


class StepperOwner:
    _stepper: Stepper

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker; empty with `num_workers=0`."""
        return self._stepper.worker_pids

    def stats(self) -> dict[str, Any]:
        """Counters since construction, which stay readable after `close`. See docs/api.md."""
        return self._stepper.group.stats()

    def trace(
        self, path: str | os.PathLike[str], *, max_events: int = MAX_EVENTS
    ) -> AbstractContextManager[None]:
        """Record each worker's steps, resets and waits inside a `with` block, and write them to `path` for
        Perfetto as it ends, even by an error. Only the newest `max_events` are kept."""
        return tracing(self._stepper, path, max_events)

    def close(self) -> None:
        """Close the envs, each within `close_timeout`, and end the workers. Results stay valid."""
        self._stepper.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
