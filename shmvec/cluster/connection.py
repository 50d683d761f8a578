"""Joins the running Ray cluster, or starts one that never looks beyond this machine."""

import contextlib
import logging
import os
import threading
from collections.abc import Iterator
from typing import Any, ClassVar

import ray
from ray._private import ray_constants, services

from shmvec.errors import UsageError

# Without the first, Ray finds its own address by aiming a socket at a public DNS server, and listens
# on every interface. Despite its name, it holds on Linux too.
_ENVIRON = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK = ("127.", "localhost:", "[::1]:")


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray nodes and drivers that start in this block use 127.0.0.1, and contact nobody else."""
    with contextlib.ExitStack() as stack:
        for name, value in _ENVIRON.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            os.environ[name] = value
        _replace(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)  # It read the variable on import.
        # With the dashboard and usage statistics off, Ray still starts the dashboard's process, which
        # asks three clouds' metadata services where it runs. No setting prevents that.
        _replace(stack, services, "start_api_server", lambda *args, **kwargs: (None, None))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _replace(stack: contextlib.ExitStack, module: Any, name: str, value: Any) -> None:
    stack.callback(setattr, module, name, getattr(module, name))  # A Ray that lacks it is not started.
    setattr(module, name, value)


def check_connected() -> None:
    """Or Ray would start a cluster unasked, with its defaults."""
    if not ray.is_initialized():
        raise UsageError("Ray has been shut down; stop a WorkerSet before ray.shutdown(), and make a new one")


class Connection:
    """A share in this process's one connection to Ray. If a share opened it, the last one closes it."""

    _lock = threading.RLock()
    _shares: ClassVar[set["Connection"]] = set()
    _opened = contextlib.ExitStack()
    private = False  #: Whether the cluster was started here, and so will never grow.

    def __init__(self) -> None:
        with self._lock:
            if not ray.is_initialized():
                self._open()
            self._shares.add(self)

    def close(self) -> None:
        with self._lock:
            self._shares.discard(self)
            if not self._shares:
                self._opened.close()

    @classmethod
    def _open(cls) -> None:
        cls._opened.close()  # The user may have shut Ray down under earlier shares.
        address = services.get_ray_address_from_environment(os.environ.get("RAY_ADDRESS") or None, None)  # type: ignore[arg-type]
        private = address in (None, "local")
        with contextlib.ExitStack() as stack:
            if private or address.startswith(_LOOPBACK):
                stack.enter_context(loopback_only())
            stack.callback(ray.shutdown)
            if private:  # Ray would ask a metadata service about any TPU that it found.
                ray.init(
                    "local", include_dashboard=False, resources={"TPU": 0}, logging_level=logging.WARNING
                )
            else:
                ray.init(address)
            stack.callback(setattr, cls, "private", False)
            cls.private, cls._opened = private, stack.pop_all()
