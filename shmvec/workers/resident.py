"""What a worker holds in place of envs, when its group hosts some other object there."""

from collections.abc import Callable
from typing import Any

from shmvec.envs.block import EnvSpec


class Resident:
    def __init__(self) -> None:
        self.specs: list[EnvSpec] = []
        #: Puts back the trainer's registrations and log levels, which unpickling may change by its imports.
        self.after_imports: Callable[[], None] = lambda: None
        self.report_settings: Callable[[], None] = lambda: None  #: To be called once the object is built.
        self.target: Any = None  #: The object. A call builds it.
        #: Closes it, and calls its argument before each part that may take `close_timeout`.
        self.on_close: Callable[[Callable[[], None]], None] = lambda progress: None

    def close(self, before: Callable[[int], None]) -> None:
        before(0)
        self.on_close(lambda: before(0))
