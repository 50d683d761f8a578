"""Child processes that cannot outlive their parent."""

import contextlib
import faulthandler
import math
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil

from shmvec.ipc import linux
from shmvec.ipc.channel import Channel, ChannelClosed, Message, wait_readable
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.interpreter import PASSED_FD, Interpreter, OwnChild
from shmvec.ipc.started import Started
from shmvec.ipc.stopwatch import Stopwatch

#: What a child runs: it gets its end of the channel, and `inherited`.
Main = Callable[[Channel, Any], None]
#: Starts a process that runs `enter` with this main, channel end and addition to the environment.
Starter = Callable[[Main, socket.socket, Mapping[str, str]], OwnChild]

#: A child that has been stopped for this long, while this process ran, will not be continued.
STOPPED_SECONDS = 5.0
_LOOK_SECONDS = 0.25

_BOOT = f"""\
import sys
_, module, name, *sys.path[:] = sys.argv
del sys.argv[1:]
import contextlib, importlib, os, socket
for other in map(int, os.listdir("/proc/self/fd")):
    with contextlib.suppress(OSError):
        if other > {PASSED_FD} and os.get_inheritable(other):
            os.close(other)
from shmvec.ipc.process import enter
enter(getattr(importlib.import_module(module), name), socket.socket(fileno={PASSED_FD}), None, None)
"""


class CleanStart:
    """A `Starter` of interpreters that have this one's flags, path and environment as they are now."""

    def __init__(self) -> None:
        self._flags: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        for name, value in sys._xoptions.items():  # The standard library passes on only some.
            self._flags += ["-X", name if value is True else f"{name}={value}"]
        if getattr(sys.__stdout__ or sys.__stderr__, "write_through", False):
            self._flags.append("-u")
        # The last entry serves a script that found shmvec through an import hook of its own.
        self._path = list(dict.fromkeys([*map(str, sys.path), str(Path(__file__).parents[2])]))
        # A child that saw MPI's variables would take itself for one of the ranks.
        self._environ = {name: x for name, x in os.environ.items() if not name.startswith(("OMPI_", "PMI_"))}

    def __call__(self, main: Main, end: socket.socket, environ: Mapping[str, str]) -> Interpreter:
        arguments = [*self._flags, "-c", _BOOT, main.__module__, main.__name__, *self._path]
        return Interpreter(arguments, self._environ | dict(environ), end.fileno())


class Child:
    """A process in a process group of its own, with a channel to it.

    The group keeps a terminal's Ctrl-C away from it, and lets one kill reach whatever it started.
    Its public names are those of `multiprocessing.Process`.
    """

    def __init__(
        self,
        main: Main,
        environ: Mapping[str, str],
        start_method: str | Starter | None = None,
        inherited: Any = None,
    ) -> None:
        """Start `main` in a clean interpreter that never runs `__main__`, by another `Starter`, or by a
        start method of `multiprocessing`, which alone can hand over `inherited`."""
        self._exitcode: int | None = None
        self._descendants: list[psutil.Process] = []
        self._stopped: Stopwatch | None = None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        self._black_box = linux.anonymous_file()
        lifeline, self._lifeline = Descriptor.pipe()
        near, far = linux.socket_pair()
        self.channel = Channel(near)
        with far, contextlib.closing(lifeline):
            self.channel.send(Message(0, b"", [lifeline, self._black_box]))
            self._process: OwnChild | Started
            if isinstance(start_method, str):
                arguments = main, far, dict(environ), inherited
                self._process = Started(start_method, enter, arguments, environ)
            else:
                self._process = (start_method or CleanStart())(main, far, environ)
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

    def stays_stopped(self) -> bool:
        """Whether a signal, not a debugger, has kept it stopped for `STOPPED_SECONDS`. Ask often."""
        if self._stopped is not None or time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _LOOK_SECONDS
            with contextlib.suppress(psutil.Error, OSError):
                stopped = psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
                self._stopped = (self._stopped or Stopwatch()) if stopped else None
        return self._stopped is not None and self._stopped.elapsed() > STOPPED_SECONDS

    def join(self, timeout: float | None = None) -> None:
        waited = Stopwatch()
        while self.is_alive() and waited.elapsed() < (math.inf if timeout is None else timeout):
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
        if self.is_alive() and not linux.is_childless(self.pid):  # psutil reads every process of the machine.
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


def enter(main: Main, end: socket.socket, environ: Mapping[str, str] | None, inherited: Any) -> None:
    """The child's first steps. `environ` is given unless it is an interpreter that `CleanStart` started."""
    # A handler, because the env's own children would inherit SIG_IGN.
    signal.signal(signal.SIGINT, lambda *_: None)
    # Its group is in the terminal's background. With these ignored it can still write there and set modes,
    # and a read fails where it would have stopped the process.
    for number in signal.SIGTTOU, signal.SIGTTIN:
        signal.signal(number, signal.SIG_IGN)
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
