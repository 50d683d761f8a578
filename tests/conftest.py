"""Fails any test that leaves a process, a descriptor or a /dev/shm entry behind."""

import contextlib
import gc
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, settings

from tests.support import eventually

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
# A shell starts a background job with SIGINT ignored, and every process below it inherits that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# multiprocessing starts these on first use, and keeps them until exit.
_LASTING = ("multiprocessing.resource_tracker", "multiprocessing.forkserver")
_OURS = ("shmvec", "/dev/shm", "anon_inode:[eventfd]")


def _children():
    found = set()
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if not any(name in " ".join(child.cmdline()) for name in _LASTING):
                found.add(f"process {child.pid}")
    return found


def descriptors():
    """What each open descriptor of this process refers to."""
    found = {}
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            found[int(fd)] = os.readlink(f"/proc/self/fd/{fd}")
    return found


def _holdings():
    shared = {f"descriptor {fd} {to}" for fd, to in descriptors().items() if any(x in to for x in _OURS)}
    shared = {
        each for each in shared if "/pym-" not in each
    }  # multiprocessing keeps its heap for later values.
    return _children() | shared


def _names():
    return set(Path("/dev/shm").glob("*shmvec*"))


def pytest_configure(config):
    config.addinivalue_line("markers", "keeps_processes: a fixture of wider scope owns what the test starts")


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Or each collection, here and in forked workers, would walk all of torch and the like.


@pytest.fixture(scope="session")
def new_names():
    """For each name in /dev/shm, the test during which it appeared.

    A name may belong to a pool that is starting in a parallel test, so it has until the end to go.
    """
    tests = {}
    yield tests
    eventually(lambda: not tests.keys() & _names())
    if left := {str(name): tests[name] for name in tests.keys() & _names()}:
        pytest.fail(f"left behind by these tests, or by one that ran beside them: {left}")


@pytest.fixture(autouse=True)
def nothing_left_behind(request, new_names):
    before, names = _holdings(), _names()
    yield
    new_names.update(dict.fromkeys(_names() - names, request.node.nodeid))
    if request.node.get_closest_marker("keeps_processes"):
        return
    deadline = time.monotonic() + 2
    while (left := _holdings() - before) and time.monotonic() < deadline:
        gc.collect()
    if left and not request.session.testsfailed:  # A failed test's traceback holds its arrays.
        pytest.fail(f"left behind: {sorted(left)}")
