"""Tells the user's own modules from libraries.

A library is part of Python, or a package that somebody published. The user's project stays their own after
`pip install .`, and torch stays a library on `PYTHONPATH`, so the installer's records decide.
"""

import contextlib
import functools
import json
import os
import site
import sys
from pathlib import Path

# What lies in these with no record is a library's too: Debian and conda often leave none.
_PYTHON_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (os.path.dirname(contextlib.__file__), *site.getsitepackages(), site.getusersitepackages())
)


def is_library(module_name: str | None) -> bool:
    """Whether this loaded module is a library's. The script, and code that no module holds, are not."""
    if module_name == "__main__" or (module := sys.modules.get(module_name or "")) is None:
        return False
    name = str(module_name)
    while not isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str) or os.sep not in file:
        if "." not in name:  # Built in, made at run time, or a namespace package.
            folders = list(getattr(module, "__dict__", {}).get("__path__", ()))
            return name in sys.stdlib_module_names or any(is_library_file(name, each) for each in folders)
        name = name.rpartition(".")[0]
        module = sys.modules.get(name)
    return is_library_file(name, file)


@functools.cache
def is_library_file(module_name: str, file: str) -> bool:
    """The same for a module that is, or would be, loaded from `file`."""
    package = module_name.partition(".")[0]
    if package == "shmvec":
        return True
    folder = os.path.dirname(file)
    # From the inside out, since a virtual environment may lie in a folder named like the package.
    inner = file.rfind(f"{os.sep}{package}{os.sep}")
    if inner >= 0 and (published := _installed(file[:inner]).get(package)) is not None:
        return published
    if (published := _installed(folder).get(package)) is not None:
        return published
    return f"{folder}{os.sep}".startswith(_PYTHON_FOLDERS)


@functools.cache
def _installed(folder: str) -> dict[str, bool]:
    """For top-level names that were installed into `folder`, whether they came from a published package."""
    found: dict[str, bool] = {}
    is_pythons = os.path.join(folder, "").startswith(_PYTHON_FOLDERS)
    for info in Path(folder).glob("*.dist-info"):
        with contextlib.suppress(OSError, ValueError):
            published = not _is_from_a_folder(info)
            if not (published and is_pythons):  # Reading all records would take 0.1 s.
                names = {line.partition("/")[0] for line in (info / "RECORD").read_text("utf-8").splitlines()}
                found |= dict.fromkeys({name.partition(".")[0] for name in names}, published)
    return found


def _is_from_a_folder(info: Path) -> bool:
    """conda builds each of its packages from a folder, and keeps pip's record of that."""
    origin, installer = info / "direct_url.json", info / "INSTALLER"
    if not origin.exists() or (installer.exists() and installer.read_text("utf-8").strip() == "conda"):
        return False
    return "dir_info" in json.loads(origin.read_text("utf-8"))
