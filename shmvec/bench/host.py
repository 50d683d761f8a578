"""Processes that hold contenders.

Each library is timed inside a clean process of its own, so that none pays for another's imports or forks,
and one that crashes or hangs costs only its own row.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Self

import cloudpickle

from shmvec.bench.measure import Contender, Results, Slice, interleave
from shmvec.errors import ShmvecError
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.process import Child

# Makes something and cleans up after it. It is pickled, and run in the host.
Setup = Callable[..., AbstractContextManager[Any]]

# What shmvec gives its own workers by default.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_CLOSE_SECONDS = 10.0


class HostError(ShmvecError):
    """Something in a host raised, crashed or hung."""


class Host:
    """One such process. It is killed, with all it started, if an answer takes over `timeout` seconds.

    `path` replaces its `sys.path`, to reach another virtual environment of the same Python.
    """

    def __init__(
        self, *, timeout: float | None = 120, quiet: bool = True, path: Sequence[str] | None = None
    ) -> None:
        self._child = Child(_serve, _ONE_THREAD)
        self.pid = self._child.pid
        self.timeout = timeout
        self._tickets = itertools.count()
        self._unanswered = 0
        self._answers: dict[int, Any] = {}
        self._lost: str | None = None
        self.ask(_prepare, quiet, path)

    def open(self, setup: Setup, *args: Any, descriptors: Sequence[Descriptor] = (), **kwargs: Any) -> Guest:
        """Begin `setup(*args, *descriptors, **kwargs)` there. It does not wait, so hosts start together."""
        return Guest(self, self.ask(_open, setup, args, kwargs, descriptors=descriptors))

    def ask(self, function: Callable[..., Any], *args: Any, descriptors: Sequence[Descriptor] = ()) -> int:
        """Begin `function(*args, *descriptors)` there. Returns the ticket for `answer`."""
        ticket = next(self._tickets)
        if self._lost is None:
            self._unanswered += 1
            with contextlib.suppress(ChannelClosed):  # `answer` says why.
                self._child.channel.send(Message(ticket, cloudpickle.dumps((function, args)), descriptors))
        return ticket

    def answer(self, ticket: int) -> Any:
        while ticket not in self._answers:
            self._receive()
        answer = self._answers.pop(ticket)
        if isinstance(answer, HostError):
            raise answer
        return answer

    @property
    def alive(self) -> bool:
        return self._lost is None

    def close(self) -> None:
        """Let its guests clean up, unless it is busy, as after Ctrl-C; then leave nothing of it."""
        try:
            if not self._unanswered:
                self.timeout = _CLOSE_SECONDS
                with contextlib.suppress(HostError):
                    self.answer(self.ask(_close_all))
        finally:
            self._abandon("its process was closed")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _receive(self) -> None:
        if self._lost is not None:
            raise HostError(self._lost)
        if not wait_readable([self._child.channel], self.timeout):
            return self._abandon(f"no answer within {self.timeout:.0f} s")
        try:
            ticket, payload, _ = self._child.channel.receive()
        except ChannelClosed:
            self._child.join(1)
            code = self._child.exitcode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            return self._abandon(f"its process died ({cause})")
        self._unanswered -= 1
        self._answers[ticket] = pickle.loads(payload)

    def _abandon(self, why: str) -> None:
        if self._lost is None:
            self._lost = why
            self._child.destroy()


class Guest:
    """What a setup made in a host. Calling it calls that, so a hosted contender is a contender."""

    def __init__(self, host: Host, opening: int) -> None:
        self.host = host
        self._opening = opening
        self._outcome: int | HostError | None = None  # Its key in the host, or why it has none.

    def wait(self) -> int | HostError:
        """Wait until the setup is done. If it failed, each later call raises."""
        if self._outcome is None:
            try:
                self._outcome = self.host.answer(self._opening)
            except HostError as error:
                self._outcome = error
        return self._outcome

    def ask(self, method: str, *args: Any) -> int:
        """Begin a method. Returns the ticket for `host.answer`."""
        key = self.wait()
        if isinstance(key, HostError):
            raise key
        return self.host.ask(_call, key, method, args)

    def call(self, method: str, *args: Any) -> Any:
        return self.host.answer(self.ask(method, *args))

    def __call__(self, *args: Any) -> Any:
        return self.call("__call__", *args)

    def close(self) -> None:
        key = self.wait()
        if not isinstance(key, HostError):
            self._outcome = HostError("it is closed")
            with contextlib.suppress(HostError):
                self.host.answer(self.host.ask(_close, key))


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


# The rest runs in the host.

_guests: dict[int, tuple[Any, contextlib.ExitStack]] = {}
_keys = itertools.count()


def _serve(channel: Channel, _: object) -> None:
    while True:
        ticket, payload, descriptors = channel.receive()
        try:
            function, args = pickle.loads(payload)
            answer = function(*args, *descriptors)
        except ShmvecError as error:
            answer = HostError("\n".join([str(error), *getattr(error, "__notes__", ())]))
        except Exception as error:
            answer = HostError(f"{type(error).__name__}: {error}")
            answer.add_note(traceback.format_exc().rstrip())
        channel.send(Message(ticket, pickle.dumps(answer)))


def _prepare(quiet: bool, path: Sequence[str] | None) -> None:
    # Or a peer's forked workers would each copy all of torch's objects by collecting them.
    os.register_at_fork(after_in_child=gc.freeze)
    if path is not None:
        sys.path[:] = path
    if quiet:
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), 1)
            os.dup2(null.fileno(), 2)


def _open(setup: Setup, args: tuple[Any, ...], kwargs: dict[str, Any], *descriptors: Descriptor) -> int:
    key, cleanup = next(_keys), contextlib.ExitStack()
    _guests[key] = cleanup.enter_context(setup(*args, *descriptors, **kwargs)), cleanup
    return key


def _call(key: int, method: str, args: tuple[Any, ...]) -> Any:
    return getattr(_guests[key][0], method)(*args)


def _close(key: int) -> None:
    _guests.pop(key)[1].close()


def _close_all() -> None:
    for key in reversed(list(_guests)):
        _close(key)
