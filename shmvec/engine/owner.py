"""What every class that owns an engine offers."""

from types import TracebackType
from typing import Any, Self

from shmvec.engine.engine import Engine


class EngineOwner:
    _engine: Engine

    @property
    def worker_pids(self) -> list[int]:
        """The process id of each worker; empty with `num_workers=0`."""
        return self._engine.worker_pids

    def stats(self) -> dict[str, Any]:
        """Counters since construction, which stay readable after `close`. See docs/api.md."""
        return self._engine.client.stats()

    def close(self) -> None:
        """Give the envs 3 s in all to close, then kill what is left. Arrays already returned stay valid."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()
