"""Every call that only Linux has. A port to another system starts and ends here."""

import _socket
import contextlib
import ctypes
import math
import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from shmvec.errors import ShmvecError

if sys.platform == "win32":
    raise ShmvecError("shmvec needs POSIX shared memory and semaphores; on Windows, run it under WSL 2")

import fcntl

from shmvec.ipc.descriptors import Descriptor

# Which calls `os` offers depends on the C library that Python was built against, and conda builds against
# an old one. So those that are newer than glibc 2.17 are taken from the C library that is running.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_MFD_CLOEXEC = 1

SHM_DIR = "/dev/shm"
#: Asks a worker for its stack. A real-time signal, which envs are unlikely to use themselves.
STACK_SIGNAL = signal.SIGRTMIN + 5


def anonymous_file() -> Descriptor:
    """A descriptor for memory that has no name and does not count against /dev/shm."""
    descriptor = Descriptor.open(_LIBC.memfd_create, b"shmvec", _MFD_CLOEXEC)
    if descriptor.fileno() < 0:
        descriptor.detach()
        raise last_error()
    return descriptor


def last_error() -> OSError:
    """Why this thread's last call into the C library failed."""
    return OSError(number := ctypes.get_errno(), os.strerror(number))


def reserve(fd: int, size: int) -> None:
    """Allocate the pages now, so that a shortage is an OSError here and not a SIGBUS later."""
    os.posix_fallocate(fd, 0, size)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets that keep message boundaries."""
    near, far = _socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    return as_socket(near), as_socket(far)


def as_socket(owner: Descriptor | _socket.socket) -> socket.socket:
    """Take a packet socket over from `owner`. By way of `detach`, as in `socket.socketpair`, an interrupt
    could lose it."""
    with contextlib.closing(owner):
        end = packet_socket()
        os.dup2(owner.fileno(), end.fileno(), inheritable=False)
    return end


def packet_socket() -> socket.socket:
    """A Unix socket that keeps message boundaries, to listen or connect with."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def socket_address(folder: int, name: str) -> str:
    """The address of `name` in an open folder. A path would have to fit in 107 bytes."""
    return f"/proc/self/fd/{folder}/{name}"


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process and user ids of the other end, as the kernel knows them.

    The process id is 0 if that process is in a PID namespace which this one cannot see.
    """
    credentials = struct.Struct("iII")
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    pid, uid, _ = credentials.unpack(raw)
    return pid, uid


def open_bell() -> Descriptor:
    """A descriptor that any holder can make readable, and that no holder's death can damage."""
    return Descriptor.open(os.eventfd, 0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)


def ring_bell(fd: int) -> None:
    os.eventfd_write(fd, 1)


def silence_bell(fd: int) -> None:
    os.eventfd_read(fd)


def die_with_writer(lifeline: int) -> None:
    """Have the kernel SIGKILL this process group when the pipe's write end closes.

    It needs no help from the process, so it works while an env holds the GIL. PR_SET_PDEATHSIG
    would follow the parent's thread rather than its process, and miss the env's children.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def save_action(number: int) -> Callable[[], object]:
    """A function that puts back the signal's native handler. `signal.signal` overwrites it unseen."""
    action = ctypes.create_string_buffer(256)  # Room for any `struct sigaction`.
    _LIBC.sigaction(number, None, action)
    return lambda: _LIBC.sigaction(number, action, None)


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def pin_to(core: int) -> None:
    os.sched_setaffinity(0, {core})


#: The core that this thread is running on.
current_core: Callable[[], int] = _LIBC.sched_getcpu


@contextlib.contextmanager
def held_to(core: int) -> Iterator[None]:
    """Move this thread to `core`, if it may use that, and keep it there for the length of the block."""
    allowed = os.sched_getaffinity(0)
    if core in allowed:
        pin_to(core)
    try:
        yield
    finally:
        if os.sched_getaffinity(0) == {core}:  # Or somebody has set it meanwhile, and theirs stands.
            os.sched_setaffinity(0, allowed)


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may use: its affinity, capped by its cgroups' CPU quota."""
    limits = [float(len(allowed_cores()))]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(quota[0] / quota[1])
    return math.ceil(min(limits))


def available_memory(root: Path = Path("/")) -> int:
    """The most bytes that could be allocated now, capped by the cgroups' memory limit."""
    lines = (root / "proc/meminfo").read_text().splitlines()
    limits = [1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable:")]
    for group in _cgroups(root, "memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits, default=sys.maxsize)


def _cgroups(root: Path, controller: str) -> list[Path]:
    """The folders of this process's cgroup and of its ancestors, under either cgroup version."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return []
    folders = []
    for _, controllers, name in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            folders += [root / "sys/fs/cgroup" / controllers / part for part in (own, *own.parents)]
    return folders


def _numbers(path: Path) -> list[int]:
    """The non-negative integers in a cgroup file; "max" and "-1", which mean no limit, drop out."""
    try:
        return [int(word) for word in path.read_text().split() if word.isdigit()]
    except OSError:
        return []
