"""Worker processes that hold contenders in place of envs.

Each library is timed inside a process of its own, so that none pays for another's imports or forks, and one
that crashes or hangs costs only its own row. A contender builds and steps its envs itself: no block stands
around them, so nothing is accelerated, adapted or counted unless the contender is shmvec.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import os
import signal
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

from shmvec.bench.measure import Contender, Results, Slice, interleave
from shmvec.errors import ShmvecError, WorkerDiedError
from shmvec.ipc.channel import wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.started import HASH_SEED
from shmvec.workers.faults import WorkerTraceback
from shmvec.workers.group import WorkerGroup
from shmvec.workers.options import Options, check_seconds
from shmvec.workers.supervisor import Supervisor
from shmvec.workers.ticket import Ticket

# Makes something and cleans up after it. It is pickled, and run in the host.
Setup = Callable[..., AbstractContextManager[Any]]

_UNDISTURBED_SECONDS = 1.5  # Longer than a turn.


class HostError(ShmvecError):
    """Something in a host raised, crashed or hung."""

    def __init__(self, message: str, original: Exception | None = None) -> None:
        super().__init__(message)
        self.original = original  #: What was raised, with the host's traceback as its cause.


class HostGroup(WorkerGroup):
    """Hosts that are forked from one clean interpreter, so that all but the first start in milliseconds."""

    supervisor: Supervisor

    def __init__(self, *, timeout: float | None = 120, path: Sequence[str] | None = None) -> None:
        """`path` is the hosts' `sys.path`, to reach another virtual environment of the same Python."""
        # A pool fixes the order of sets of strings, and `shmvec check` must see an env that depends on it.
        options = Options(worker_environ={HASH_SEED: os.environ.get(HASH_SEED, "random")})
        supervisor = Supervisor(None, options, libraries=[__name__])
        super().__init__(supervisor, lambda *_: (_prepare, (True,), ()), independent=True)
        self._path = path
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float | None) -> None:
        """A host is killed, with all that it started, if a call takes longer."""
        self.supervisor.step_timeout = check_seconds("timeout", seconds)

    def add_worker(self) -> int:
        with _search_path(self._path):
            self.supervisor.add(1)
        self.connect()
        return len(self.links) - 1

    def close(self, timeout: float | None = None) -> None:
        """Guests get to clean up unless a host is busy, as after Ctrl-C."""
        super().close(0 if any(link.is_busy() for link in self.links) else timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextlib.contextmanager
def _search_path(path: Sequence[str] | None) -> Iterator[None]:
    """A worker starts with the path that its parent has at that moment."""
    own = sys.path
    sys.path = own if path is None else list(path)
    try:
        yield
    finally:
        sys.path = own


class Host(contextlib.ExitStack):
    """One process of `group`, or of a group of its own that is made with `options`."""

    def __init__(self, group: HostGroup | None = None, *, quiet: bool = True, **options: Any) -> None:
        super().__init__()
        self.group = group or self.enter_context(HostGroup(**options))
        try:
            self._worker = self.group.add_worker()
            self.answer(self._submit(_prepare, quiet))
        except BaseException:
            self.close()
            raise
        if group is not None:
            self.callback(group.remove, [self._worker])
        self.pid = self.group.supervisor.pids()[self._worker]

    def open(self, setup: Setup, *args: Any, descriptors: Sequence[Descriptor] = (), **kwargs: Any) -> Guest:
        """Begin `setup(*args, *descriptors, **kwargs)` there. It does not wait, so hosts load together."""
        bound = functools.partial(setup, *args, **kwargs)
        return Guest(self, self._submit(_open, bound, descriptors=descriptors))

    def ask(self, function: Callable[..., Any], *args: Any) -> Ticket:
        """Begin `function(*args)` there. Returns the ticket for `answer`."""
        return self._submit(_run, function, args)

    def answer(self, ticket: Ticket) -> Any:
        # The group's own waiting looks at every host 20 times a second, on cores that are being measured.
        link = self.group.links[self._worker]
        if self.alive and link.is_busy() and not self.group.is_done(ticket):
            wait_readable([link.channel], min(_UNDISTURBED_SECONDS, self.group.supervisor.step_timeout))
        self.group.wait(ticket)
        try:
            return self.group.result(ticket, self._worker)
        except Exception as error:
            raise self._explain(error) from None

    @property
    def alive(self) -> bool:
        return not self.group.links[self._worker].hung_up

    def _submit(self, function: Callable[..., Any], *args: Any, descriptors: Sequence[Any] = ()) -> Ticket:
        request = self.group.request(self._worker, function, *args, descriptors=descriptors)
        return self.group.submit({self._worker: request})

    def _explain(self, error: Exception) -> HostError:
        """The error in a command's words, which name no worker."""
        supervisor = self.group.supervisor
        if not isinstance(error.__cause__, WorkerTraceback):
            if not isinstance(error, WorkerDiedError):
                return HostError(f"no answer within {supervisor.step_timeout:.0f} s")
            code = error.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return HostError(f"its process died ({cause})")
        name = supervisor.name(self._worker)
        if isinstance(error, ShmvecError):
            notes = [note for note in error.__notes__ if note != f"Raised by {name}."]
            return HostError("\n".join([str(error).removeprefix(f"{name}: "), *notes]), error)
        return HostError(f"{type(error).__name__}: {str(error).removeprefix(f'{name}: ')}", error)


class Guest:
    """What a setup made in a host. Calling it calls that, so a hosted contender is a contender."""

    def __init__(self, host: Host, opening: Ticket) -> None:
        self.host = host
        self._opening = opening

    def wait(self) -> None:
        """Wait until the setup is done. If it failed, each later call raises."""
        self.host.group.wait(self._opening)

    def ask(self, method: str, *args: Any) -> Ticket:
        """Begin a method. Returns the ticket for `host.answer`."""
        return self.host._submit(_call, self.host.answer(self._opening), method, args)

    def call(self, method: str, *args: Any) -> Any:
        return self.host.answer(self.ask(method, *args))

    def __call__(self, *args: Any) -> Any:
        return self.call("__call__", *args)

    def close(self) -> None:
        with contextlib.suppress(HostError):
            self.host.answer(self.host._submit(_close, self.host.answer(self._opening)))


def interleave_survivors(
    contenders: Mapping[str, Contender], required: Collection[str], **options: Any
) -> tuple[Results, dict[str, str]]:
    """`interleave`, but a contender that fails drops out unless it is required. Also returns why each did."""
    failures: dict[str, str] = {}

    def guarded(name: str) -> Contender:
        def turn(seconds: float) -> Slice:
            try:
                if name not in failures:
                    return contenders[name](seconds)
            except HostError as error:
                if name in required:
                    raise
                failures[name] = " ".join(str(error).split())[:200]
            return Slice(0, seconds)

        return turn

    results = interleave({name: guarded(name) for name in contenders}, **options)
    return Results({name: turns for name, turns in results.slices.items() if name not in failures}), failures


# The rest runs in the host. Its `Resident` holds each guest, with what cleans up after it, under a key.

_keys = itertools.count()


def _prepare(session: Any, quiet: bool) -> None:
    resident = session.block
    resident.target, resident.on_close = {}, lambda progress: _close_all(resident.target, progress)
    # Or a peer's forked workers would each copy all of torch's objects by collecting them.
    os.register_at_fork(after_in_child=gc.freeze)
    if quiet:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 1)
            os.dup2(null.fileno(), 2)


def _run(session: Any, function: Callable[..., Any], args: Sequence[Any]) -> Any:
    return function(*args)


def _open(session: Any, setup: Setup) -> int:
    key, cleanup = next(_keys), contextlib.ExitStack()
    session.block.target[key] = cleanup.enter_context(setup(*session.descriptors)), cleanup
    return key


def _call(session: Any, key: int, method: str, args: Sequence[Any]) -> Any:
    guest, _ = session.block.target[key]
    return getattr(guest, method)(*args)


def _close(session: Any, key: int) -> None:
    _, cleanup = session.block.target.pop(key)
    cleanup.close()


def _close_all(guests: Mapping[int, tuple[Any, contextlib.ExitStack]], progress: Callable[[], None]) -> None:
    for _, cleanup in reversed(list(guests.values())):
        progress()
        with contextlib.suppress(Exception):  # What has failed already has been reported.
            cleanup.close()
