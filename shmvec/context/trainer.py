"""The state of the trainer's interpreter, taken when a pool is made, which each of its workers takes on."""

import contextlib
import linecache
import multiprocessing
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FunctionType
from typing import Any

import numpy as np

from shmvec.context.generators import GeneratorSeeds
from shmvec.context.logs import LogSetup
from shmvec.context.warning_filters import apply_filters, capture_filters


class Context:
    def __init__(self) -> None:
        self.argv = [str(word) for word in sys.argv]
        self.logs, self.seeds = LogSetup(), GeneratorSeeds()
        self._cwd = ""
        with contextlib.suppress(FileNotFoundError):
            self._cwd = os.getcwd()
        self._authkey = bytes(multiprocessing.current_process().authkey)
        self._filters = capture_filters()
        self._float_errors = {kind: how for kind, how in np.geterr().items() if how not in ("call", "log")}
        self._recursion_limit = sys.getrecursionlimit()
        main = vars(sys.modules["__main__"])
        self._script: str | None = main.get("__file__")
        self._members = {name for name, value in main.items() if _is_of_script(value)}
        if isinstance(outer := main.get("__getattr__"), _Members):  # This is a worker itself.
            self._members |= outer.names
        # A notebook's cells are in no file, and the script's file may be edited while it runs.
        cached = linecache.cache.copy().items()
        self._lines = {path: entry[2] for path, entry in cached if len(entry) == 4 and entry[1] is None}
        if self._script:
            self._lines[self._script] = linecache.getlines(self._script)

    def enter_directory(self) -> None:
        """Any directory will do if that one is gone: no relative path could have led anywhere."""
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self._cwd)

    def apply(self, worker: int, send_log: Callable[[bytes], bool]) -> None:
        """In a worker, once it has imported its libraries."""
        process = multiprocessing.current_process()
        process.name, process.authkey = f"shmvec-worker-{worker}", self._authkey
        apply_filters(self._filters)
        self.logs.apply(send_log)
        np.seterr(**self._float_errors)  # type: ignore[arg-type]
        sys.setrecursionlimit(max(self._recursion_limit, sys.getrecursionlimit()))
        for path, lines in self._lines.items():
            linecache.cache[path] = 0, None, lines, path

    def stand_in_for_script(self, fetch: Callable[[str], Any]) -> None:
        """In a clean interpreter: let `__main__` get a class or function that it lacks from `fetch`."""
        main = vars(sys.modules["__main__"])
        # With this spec, a process that an env spawns does not run `__file__`, which may have no main guard.
        main.update(__getattr__=_Members(self._members, fetch), __spec__=ModuleSpec("__main__", None))
        if self._script:
            main["__file__"] = self._script


def _is_of_script(value: Any) -> bool:
    return issubclass(type(value), type | FunctionType) and value.__module__ == "__main__"


class _Members:
    def __init__(self, names: set[str], fetch: Callable[[str], Any]) -> None:
        self.names, self._fetch = names, fetch

    def __call__(self, name: str) -> Any:
        if name not in self.names:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return vars(sys.modules["__main__"]).setdefault(name, self._fetch(name))
