"""Every call that only Linux has. A port to another system starts and ends here."""

import _socket
import contextlib
import ctypes
import fcntl
import math
import mmap
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from shmvec.ipc.descriptors import Descriptor, keep_standard_streams

# Which calls `os` offers depends on the C library that Python was built against, and conda builds against
# an old one. So those that are newer than glibc 2.17 are taken from the C library that is running.
_LIBC = ctypes.PyDLL(None, use_errno=True)
_WAITING_LIBC = ctypes.CDLL(None)  # Its calls release the GIL.
_LIBC.mmap.restype = _LIBC.sem_open.restype = ctypes.c_void_p
_LIBC.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_LIBC.sem_close.argtypes = [ctypes.c_void_p]
_LIBC.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
_MFD_CLOEXEC, _MAP_FIXED = 1, 0x10
_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_PF_FORKNOEXEC = 0x40
_TIMESPEC = struct.Struct("ll")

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


def map_at(address: int, size: int, fd: int, offset: int, private: bool) -> None:
    """Replace the mapping at `address` with one of a file."""
    flags = _MAP_FIXED | (mmap.MAP_PRIVATE if private else mmap.MAP_SHARED)
    if _LIBC.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, offset) != address:
        raise last_error()


open_semaphore: Callable[[bytes, int], int] = _LIBC.sem_open
close_semaphore: Callable[[int], int] = _LIBC.sem_close
post_semaphore: Callable[[object], int] = _LIBC.sem_post


def semaphore_path(name: str) -> str:
    """glibc puts "sem." before the name, and musl does not."""
    path = f"{SHM_DIR}/sem.{name.lstrip('/')}"
    return path if os.path.exists(path) else SHM_DIR + name


if hasattr(_WAITING_LIBC, "sem_clockwait"):

    def wait_for_semaphore(address: ctypes.c_void_p, seconds: float) -> bool:
        """Take a token, unless the time runs out or a signal comes. The wall clock plays no part."""
        deadline = _TIMESPEC.pack(*divmod(time.monotonic_ns() + int(seconds * 1e9), 10**9))
        return not _WAITING_LIBC.sem_clockwait(address, time.CLOCK_MONOTONIC, deadline)

else:

    def wait_for_semaphore(address: ctypes.c_void_p, seconds: float) -> bool:
        """Before glibc 2.30 a deadline can only be a time on the wall clock."""
        deadline = _TIMESPEC.pack(*divmod(time.time_ns() + int(seconds * 1e9), 10**9))
        return not _WAITING_LIBC.sem_timedwait(address, deadline)


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Connected sockets that keep message boundaries."""
    keep_standard_streams()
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
    keep_standard_streams()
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


def adopting_orphans(function: Callable[[], None]) -> None:
    """While `function` runs, a descendant whose parent exits becomes a child of this process."""
    before = ctypes.c_int()
    if _LIBC.prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(before), 0, 0, 0):
        raise last_error()
    try:
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        function()
    finally:
        _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def thread_count() -> int:
    """The threads of this process, those that native libraries started included."""
    return len(os.listdir("/proc/self/task"))


def is_childless(pid: int) -> bool:
    """False if it has children, or the kernel does not list them."""
    tasks = Path(f"/proc/{pid}/task")
    try:
        return not any((task / "children").read_bytes() for task in tasks.iterdir())
    except OSError:
        return False


def is_fork() -> bool:
    """Whether this process was forked, and still runs its parent's program."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _PF_FORKNOEXEC)


def open_files() -> dict[int, str]:
    """What each open descriptor of this process refers to."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # That of the listing itself.
            found[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return found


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
    """The most bytes that could be allocated now, capped by what the cgroups' memory limits leave."""
    lines = (root / "proc/meminfo").read_text().splitlines()
    limits = [1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable:")]
    for group in _cgroups(root, "memory"):
        for limit in _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes"):
            limits.append(max(limit - _memory_in_use(group), 0))
    return min(limits, default=sys.maxsize)


def _memory_in_use(group: Path) -> int:
    """Cached files do not count, since the kernel gives those up when memory is short."""
    used = sum(_numbers(group / "memory.current") + _numbers(group / "memory.usage_in_bytes"))
    with contextlib.suppress(OSError):
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        for name in "active_file", "inactive_file":
            used -= int(counts.get(f"total_{name}", counts.get(name, 0)))
    return max(used, 0)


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
