"""A process that workers are forked from. They share its memory and its code, and start in milliseconds.

It forks twice for each, and the process in between exits while the template's parent adopts orphans. So a
worker is a child of that parent, as one that it had started itself would be, and does not need the template.
"""

import contextlib
import functools
import gc
import mmap
import multiprocessing.util
import os
import pickle
import socket
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.interpreter import OwnChild, reap
from shmvec.ipc.process import Child, Main, Starter, enter
from shmvec.ipc.stopwatch import Stopwatch

_FORK_SECONDS = 10.0  # A template that takes longer has been stopped.
_HARMLESS_FILES = "/dev/null", "/dev/urandom", "/dev/random"

_adopting = threading.Lock()  # Adopting orphans is a setting of the whole process.
os.register_at_fork(after_in_child=_adopting._at_fork_reinit)  # type: ignore[attr-defined]


class NoFork(Exception):
    """The template has gone, is not safe to fork, or cannot be used on this system."""


class Template:
    """A `Starter`, which any thread may call."""

    def __init__(
        self,
        start_method: str | Starter,
        environ: Mapping[str, str],
        prepare: Callable[[], None] | None = None,
        inherited: Any = None,
    ) -> None:
        """Start it, and have it run `prepare`, which is pickled. Its forks get `inherited`."""
        self.child = Child(_serve, environ, start_method, inherited)
        with contextlib.suppress(ChannelClosed):  # `wait_until_ready` tells.
            self.child.channel.send(Message(0, pickle.dumps(prepare)))

    def wait_until_ready(self, timeout: float) -> None:
        """Raises NoFork if `prepare` crashed it or left what forks cannot share, and TimeoutError."""
        if not _wait_for(self.child.channel, timeout).tag:
            raise NoFork

    def __call__(self, main: Main, end: socket.socket, environ: Mapping[str, str]) -> OwnChild:
        try:
            return _Fork(self.child.channel, pickle.dumps((main, dict(environ))), end)
        except (ChannelClosed, OSError) as error:
            raise NoFork from error

    def close(self) -> None:
        self.child.destroy()


class _Fork(OwnChild):
    def __init__(self, template: Channel, request: bytes, end: Any) -> None:
        super().__init__()
        answer, far = Channel.pair()
        self._if_abandoned(functools.partial(_reap_unanswered, answer))

        def fork() -> None:
            with contextlib.closing(far):
                template.send(Message(0, request, [end, far]))
            self._unreaped.append(_wait_for(answer, _FORK_SECONDS).tag)

        with _adopting:
            linux.adopting_orphans(fork)
        self.pid = self._unreaped[0]
        self._if_abandoned(functools.partial(reap, self._unreaped))
        answer.close()


def _reap_unanswered(answer: Channel) -> None:
    """An interrupt came before the fork's id was stored. The id stays in the channel until it is reaped."""
    with contextlib.suppress(NoFork):
        if answer.fileno() >= 0:
            reap([_wait_for(answer, 1).tag])
    answer.close()


def _wait_for(channel: Channel, timeout: float) -> Message:
    """The next message, which stays in the channel."""
    waited = Stopwatch()
    try:
        while (message := channel.peek()) is None:
            if waited.elapsed() > timeout:
                raise TimeoutError
            wait_readable([channel], 0.05)
    except ChannelClosed:
        raise NoFork from None
    return message


# The rest runs in the template.


def _serve(channel: Channel, inherited: Any) -> None:
    before, folders = linux.open_files(), _temporary_folders()
    if prepare := pickle.loads(channel.receive().payload):
        prepare()
    # Forks would share the position in an open file, and a device or a thread would not work in them.
    opened = [to for fd, to in linux.open_files().items() if fd not in before and to not in _HARMLESS_FILES]
    channel.send(Message(int(not opened and _temporary_folders() <= folders and _has_one_thread()), b""))
    gc.freeze()  # Or each fork's first collection would write to every page.
    while True:
        _, request, (end, far) = channel.receive()
        fd = end.detach()
        if not (pid := _fork_twice()):
            break
        os.close(fd)
        with contextlib.closing(Channel.adopt(far)) as answer, contextlib.suppress(ChannelClosed):
            answer.send(Message(pid, b""))
    # As `multiprocessing` does in its own forks, so that inherited locks, queues and proxies work.
    multiprocessing.util._finalizer_registry.clear()  # type: ignore[attr-defined]
    multiprocessing.util._run_after_forkers()  # type: ignore[attr-defined]
    main, environ = pickle.loads(request)
    enter(main, socket.socket(fileno=fd), environ, inherited)


def _temporary_folders() -> int:
    """How many there are. The first fork to exit would remove them."""
    finalizers = weakref.finalize._registry.values()  # type: ignore[attr-defined]
    return sum(isinstance(each.weakref(), tempfile.TemporaryDirectory) for each in finalizers)


def _has_one_thread() -> bool:
    if linux.thread_count() > 1:
        _wait_for_exit(os.fork() or os._exit(0))  # OpenBLAS ends its threads at a fork, and so is safe.
    return linux.thread_count() == 1


def _fork_twice() -> int:
    """The id of a new process that has been orphaned; 0 in that process."""
    with mmap.mmap(-1, 8) as shared:
        if not (between := os.fork()):
            pid = -1
            try:
                if not (pid := os.fork()):
                    return 0
                os.setpgid(pid, pid)  # Before the template's own group can be killed.
                shared.write(pid.to_bytes(8))
            finally:
                if pid:
                    os._exit(0)
        _wait_for_exit(between)
        if not (pid := int.from_bytes(shared.read(8))):
            raise ChannelClosed  # The template ends, and its parent finds out why no process can start.
    return pid


def _wait_for_exit(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # The user's program ignores SIGCHLD.
        os.waitpid(pid, 0)
