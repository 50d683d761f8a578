"""A process that `multiprocessing` starts, with Ctrl-C kept out of that module's bookkeeping.

An interrupt in there can lose the process's id, its exit code or the descriptors of its pipes.
"""

import contextlib
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shmvec.ipc import linux

HASH_SEED = "PYTHONHASHSEED"


class Started:
    """Its names are those of `multiprocessing.Process`."""

    def __init__(
        self, start_method: str, target: Callable[..., None], args: Sequence[Any], environ: Mapping[str, str]
    ) -> None:
        """Of `environ`, only the hash seed is applied here: a new interpreter reads that as it starts."""
        context: Any = multiprocessing.get_context(start_method)
        with _ctrl_c_deferred(), _hash_seed(environ.get(HASH_SEED)):
            process = context.Process(target=target, args=args, daemon=True, name="shmvec")
            process.start()
            self._process, self.pid = process, int(process.pid)
            self._finalizer = weakref.finalize(self, _reap, process, os.getpid())
            self._finalizer.atexit = False  # Its pool closes it then.
            # Otherwise any process that the user forks would terminate it on exit.
            multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]

    @property
    def exitcode(self) -> int | None:
        with _ctrl_c_deferred():
            return self._process.exitcode  # type: ignore[no-any-return]

    def close(self) -> None:
        with _ctrl_c_deferred():
            self._finalizer()


def _reap(process: Any, parent: int) -> None:
    """One that still runs has been abandoned halfway through its start, and is killed."""
    if parent == os.getpid():
        process.kill()
        process.join(1)
        if not process.is_alive():
            process.close()


@contextlib.contextmanager
def _hash_seed(seed: str | None) -> Iterator[None]:
    before = os.environ.get(HASH_SEED)
    try:
        if seed is not None:
            os.putenv(HASH_SEED, seed)
        yield
    finally:
        os.unsetenv(HASH_SEED) if before is None else os.putenv(HASH_SEED, before)


@contextlib.contextmanager
def _ctrl_c_deferred() -> Iterator[None]:
    """Blocking the signal will not do: another thread would take it, and the handler still run here."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[Any] = []

    def defer(*arguments: Any) -> None:
        if caught:  # A second one gets through, since a forkserver can take forever to start.
            handler(*caught.pop())
        else:
            caught.append(arguments)

    restore_native = linux.save_action(signal.SIGINT)
    try:
        signal.signal(signal.SIGINT, defer)
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        restore_native()
        if caught:
            handler(*caught.pop())
