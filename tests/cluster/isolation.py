"""Keeps a test's Ray apart from the user's: its own folders, and no cluster but the one that it starts."""

import contextlib
import os
import tempfile


@contextlib.contextmanager
def ray_environ():
    """For a process that uses Ray. The folder is short, as Ray puts sockets in it."""
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        yield inherited | {"RAY_TMPDIR": folder, "HOME": folder}
