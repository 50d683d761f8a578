"""The private folder in which servers have their sockets, and the names that they go by."""

import contextlib
import fcntl
import os
import re
import socket
import stat
from collections.abc import Iterator
from pathlib import Path

from shmvec.errors import ShmvecError, UsageError
from shmvec.ipc import linux
from shmvec.ipc.descriptors import Descriptor

VARIABLE = "SHMVEC_SOCKET_DIR"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")


class NoServer(ShmvecError):
    """Nothing listens under that name."""


def check_name(name: str) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            'a server\'s name is 1 to 64 letters, digits, "_", "." and "-", and starts with a letter or '
            f"digit; {name!r:.100} is not one"
        )
    return name


def location() -> Path:
    """Not under XDG_RUNTIME_DIR: services, batch jobs and login shells differ in whether they have one."""
    return Path(os.environ.get(VARIABLE) or f"/tmp/shmvec-{os.geteuid()}")


def names() -> list[str]:
    """Those that have a socket, live or stale."""
    try:
        with _opened() as folder:
            found = [entry.removesuffix(".sock") for entry in os.listdir(folder) if entry.endswith(".sock")]
    except FileNotFoundError:
        return []
    return sorted(filter(_NAME.fullmatch, found))


def dial(name: str, timeout: float) -> socket.socket:
    """A connection to the server of that name, which is known to be this user's."""
    file = f"{check_name(name)}.sock"
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(linux.packet_socket())
        connection.settimeout(timeout)
        try:
            with _opened() as folder:
                connection.connect(linux.socket_address(folder, file))
        except FileNotFoundError:
            others = f" (there are: {', '.join(found)})" if (found := names()) else ""
            raise NoServer(
                f"no server is named {name!r} in {location()}{others}; start one with "
                f"`shmvec serve ENV --num-envs N --name {name}`"
            ) from None
        except ConnectionRefusedError:
            raise NoServer(f"the server {name!r} has died or is stopping; start it again") from None
        if (uid := linux.peer_of(connection)[1]) != os.geteuid():
            raise ShmvecError(f"the server {name!r} belongs to user {uid}; only that user can use it")
        undo.pop_all()
    return connection


@contextlib.contextmanager
def listening(name: str) -> Iterator[socket.socket]:
    """Listen under a name. A file lock decides who has it, since a lock ends with its process and a socket
    file stays.
    """
    file = f"{check_name(name)}.sock"
    with _opened(create=True) as folder, _locked(folder, name), linux.packet_socket() as listener:
        _remove(folder, file)
        listener.bind(linux.socket_address(folder, file))
        try:
            os.chmod(file, 0o600, dir_fd=folder)
            listener.listen()
            yield listener
        finally:
            _remove(folder, file)


@contextlib.contextmanager
def _opened(*, create: bool = False) -> Iterator[int]:
    """The folder's descriptor. All else goes through that, so the folder in use is the one checked."""
    path, fix = location(), f"set {VARIABLE} to a folder of your own with mode 700"
    try:
        if create:
            with contextlib.suppress(FileExistsError):
                path.mkdir(0o700, parents=True)
        folder = Descriptor.open(os.open, path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not create:
            raise
        why = "It is a symbolic link" if os.path.islink(path) else error.strerror
        raise ShmvecError(f"cannot keep servers' sockets in {path} ({why}); {fix}") from None
    with contextlib.closing(folder):
        found = os.fstat(folder.fileno())
        if found.st_uid != os.geteuid():
            raise ShmvecError(f"{path} belongs to user {found.st_uid}, and you are {os.geteuid()}; {fix}")
        if (mode := stat.S_IMODE(found.st_mode)) & 0o077:
            raise ShmvecError(f"{path} has mode {mode:o}, so it is open to other users; {fix}")
        yield folder.fileno()


@contextlib.contextmanager
def _locked(folder: int, name: str) -> Iterator[None]:
    file = f"{name}.lock"
    while True:
        lock = Descriptor.open(os.open, file, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600, dir_fd=folder)
        with contextlib.closing(lock):
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ShmvecError(
                    f"a server named {name!r} is running already; stop it, or choose another --name"
                ) from None
            if os.fstat(lock.fileno()).st_nlink:  # Else its last holder removed it after we opened it.
                try:
                    yield
                finally:
                    _remove(folder, file)
                return


def _remove(folder: int, file: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(file, dir_fd=folder)
