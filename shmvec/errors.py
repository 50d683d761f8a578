"""The exceptions that shmvec raises."""

import multiprocessing
import sys
from collections.abc import Iterable


class ShmvecError(RuntimeError):
    """The base of shmvec's own errors."""


class UsageError(ShmvecError, ValueError):
    """A call that cannot be made now, or not with these arguments. It changed nothing."""


class MismatchError(ValueError, TypeError):
    """A value does not fit its space, or an env broke its interface. Callers see it as either base,
    since upstream raises both."""


class WorkerDiedError(ShmvecError):
    """A worker process ended. `env_ids` are the envs it held; a negative `exitcode` is a signal."""

    def __init__(self, message: str, env_ids: Iterable[int] = (), exitcode: int | None = None) -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)
        self.exitcode = exitcode


class EnvTimeoutError(ShmvecError, multiprocessing.TimeoutError):
    """The envs in `env_ids` did not answer in time."""

    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)


class DatasetError(ShmvecError):
    """A dataset is missing, damaged, in use or of another kind. `path` is the file or folder at fault."""

    def __init__(self, message: str, path: object = None) -> None:
        super().__init__(message)
        self.path = path


def require_linux() -> None:
    if sys.platform != "linux":
        way = "WSL 2" if sys.platform == "win32" else "a Linux container or virtual machine"
        raise ShmvecError(f"shmvec runs only on Linux, and this is {sys.platform}; run it in {way}")
