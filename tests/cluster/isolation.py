"""Keeps a test's Ray apart from the user's: its own folders, and no cluster but the one that it starts."""

import os
import pickle
import tempfile
from pathlib import Path

from tests.support import ROOT, run_script


def seen_on_ray():
    """What scenario.py saw."""
    # The folder is short, as Ray puts sockets in it.
    with tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as folder:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        (work := Path(folder, "work")).mkdir()
        source = (ROOT / "tests/cluster/scenario.py").read_text()
        run_script(source, work, env=inherited | {"RAY_TMPDIR": folder, "HOME": folder})
        return pickle.loads((work / "seen.pickle").read_bytes())
