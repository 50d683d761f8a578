"""The exceptions that shmvec raises."""

import multiprocessing
import sys
from collections.abc import Iterable


class ShmvecError(RuntimeError):
    """The base of shmvec's own errors. An exception that an env raises keeps its own type."""


class UsageError(ShmvecError, ValueError):
    """A call that cannot be made now, or not with these arguments. It changed nothing."""


class MismatchError(ValueError, TypeError):
    """A value does not fit its space, or an env broke its interface. Callers see it as either base,
    since upstream raises both."""


class WorkerDiedError(ShmvecError):
    """A worker process ended, and no restart was left.

    Args:
        message: The text of the error.
        env_ids: The envs that the worker held. The attribute is a list.
        exitcode: The worker's exit code, which is negative for a signal; None if it is not known.
    """

    def __init__(self, message: str, env_ids: Iterable[int] = (), exitcode: int | None = None) -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)
        self.exitcode = exitcode


class EnvTimeoutError(ShmvecError, multiprocessing.TimeoutError):
    """Envs did not answer within `step_timeout`, `start_timeout` or the `timeout` of a call.

    Args:
        message: The text of the error.
        env_ids: The envs that did not answer. The attribute is a list.
    """

    def __init__(self, message: str, env_ids: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.env_ids = list(env_ids)


class DatasetError(ShmvecError):
    """A dataset is missing, damaged, open in another writer, or of another kind.

    Args:
        message: The text of the error.
        path: The file or folder at fault. It is kept as an attribute.
    """

    def __init__(self, message: str, path: object = None) -> None:
        super().__init__(message)
        self.path = path


def require_linux() -> None:
    if sys.platform != "linux":
        way = "WSL 2" if sys.platform == "win32" else "a Linux container or virtual machine"
        raise ShmvecError(f"shmvec runs only on Linux, and this is {sys.platform}; run it in {way}")
