"""Keeps a worker's own start-up work, such as a slow import, from counting against `step_timeout`."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator

_BEAT_SECONDS = 0.02


@contextlib.contextmanager
def starting_up(beat: Callable[[], None], start_timeout: float | None) -> Iterator[None]:
    """Call `beat` from a thread while the block runs. After `start_timeout` the block counts as hung."""
    done, deadline = threading.Event(), time.monotonic() + (start_timeout or math.inf)

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS) and time.monotonic() < deadline:
            beat()

    (thread := threading.Thread(target=keep_beating, name="shmvec start-up", daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    beat()
