"""Child processes that cannot outlive their parent."""

import contextlib
import faulthandler
import json
import math
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import psutil

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.interpreter import PASSED_FD, Interpreter
from shmvec.ipc.started import Started

#: What a child runs: it gets its end of the channel, and `inherited`.
Main = Callable[[Channel, Any], None]

_BOOT = """\
import contextlib, importlib, json, os, socket, sys
sys.path[:], module, name, fd = json.loads(sys.argv.pop())
for other in map(int, os.listdir("/dev/fd")):
    with contextlib.suppress(OSError):
        if other > fd and os.get_inheritable(other):
            os.close(other)
from shmvec.ipc.process import _enter
_enter(getattr(importlib.import_module(module), name), socket.socket(fileno=fd), None, None)
"""


class Child:
    """A process in a process group of its own, with a channel to it.

    The group keeps a terminal's Ctrl-C away from it, and lets one kill reach whatever it started.
    Its public names are those of `multiprocessing.Process`.
    """

    def __init__(
        self, main: Main, environ: Mapping[str, str], start_method: str | None = None, inherited: Any = None
    ) -> None:
        """Start `main` in a clean interpreter that never runs `__main__`, or by a start method of
        `multiprocessing`, which alone can hand over `inherited`."""
        self._exitcode: int | None = None
        self._descendants: list[psutil.Process] = []
        self._black_box = linux.anonymous_file()
        lifeline, self._lifeline = Descriptor.pipe()
        near, far = linux.socket_pair()
        self.channel = Channel(near)
        with far, contextlib.closing(lifeline):
            self.channel.send(Message(0, b"", [lifeline, self._black_box]))
            self._process: Interpreter | Started
            if start_method is None:
                self._process = _start_interpreter(main, far, environ)
            else:
                self._process = Started(start_method, _enter, (main, far, dict(environ), inherited))
        self.pid: int = self._process.pid

    @property
    def exitcode(self) -> int | None:
        if self._exitcode is None:
            self._exitcode = self._process.exitcode
            if self._exitcode is not None:
                self._kill_group()  # Now, before its id can be given out again.
        return self._exitcode

    def is_alive(self) -> bool:
        return self.exitcode is None

    def join(self, timeout: float | None = None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while self.is_alive() and time.monotonic() < deadline:
            time.sleep(0.002)

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def stack(self) -> str:
        """Where it is, or where it crashed; empty if it cannot tell."""
        fd = self._black_box.fileno()
        if self.is_alive():
            self._signal(linux.STACK_SIGNAL)
            size = 0
            for _ in range(15):  # The handler writes piecemeal and says nothing when it is done.
                time.sleep(0.02)
                before, size = size, os.fstat(fd).st_size
                if size == before > 0:
                    break
        return os.pread(fd, 1 << 15, 0).decode(errors="replace").split("\nExtension modules")[0].strip()

    def note_descendants(self) -> None:
        """Remember the processes that it has started, for `kill_tree`: once it exits, none can be found."""
        if self.is_alive():
            with contextlib.suppress(psutil.Error, OSError):
                self._descendants += psutil.Process(self.pid).children(recursive=True)

    def kill_tree(self) -> None:
        """Kill it and all that it started, even what has left its process group."""
        self.note_descendants()
        self.kill()
        while self._descendants:
            with contextlib.suppress(psutil.Error):
                self._descendants.pop().kill()  # psutil checks that the id has not been given out again.

    def destroy(self) -> None:
        """Kill the tree, and release everything."""
        self.kill_tree()
        self.join(5)  # Only a process stuck in the kernel takes this long.
        if not self.is_alive():
            self._process.close()
        for handle in (self._lifeline, self._black_box, self.channel):
            handle.close()

    def _signal(self, number: int) -> None:
        if self.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)


def _start_interpreter(main: Main, end: socket.socket, environ: Mapping[str, str]) -> Interpreter:
    boot = json.dumps([[str(entry) for entry in sys.path], main.__module__, main.__name__, PASSED_FD])
    # A child that saw MPI's variables would take itself for one of the ranks.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OMPI_", "PMI_"))}
    arguments = ["-P", *["-O"] * sys.flags.optimize, "-c", _BOOT, boot]
    return Interpreter(arguments, inherited | dict(environ), end.fileno())


def _enter(main: Main, end: socket.socket, environ: dict[str, str] | None, inherited: Any) -> None:
    """The child's first steps. `environ` is given when multiprocessing started it."""
    # A handler, because the env's own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    if environ is not None:
        os.setpgid(0, 0)
        os.environ.update(environ)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        multiprocessing.current_process().daemon = False  # Or its envs could not start processes.
    end.set_inheritable(False)
    channel = Channel(end)
    with contextlib.suppress(ChannelClosed):
        lifeline, black_box = (descriptor.detach() for descriptor in channel.receive().descriptors)
        linux.die_with_writer(lifeline)
        if wait_readable([lifeline], 0):
            return  # The parent died before that took effect.
        faulthandler.enable(black_box, all_threads=False)
        faulthandler.register(linux.STACK_SIGNAL, black_box)
        main(channel, inherited)
