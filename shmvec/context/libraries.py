"""Which libraries a pool's factories need. A template imports them once, for all workers.

It never imports the user's own modules, so what those do on import, such as opening a file or making a
generator, happens in each worker.
"""

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import gymnasium

from shmvec.ownership import is_library, is_library_file

_MOST_BYTES = 1 << 18  # Of pickles, to search for env ids.


def needed_libraries(code: Sequence[Any], pickles: Iterable[bytes], *, with_envs: bool) -> list[str]:
    """The libraries that loading these pickles will import, given the `code` that they refer to.

    `with_envs` adds those of the registered envs that they name, unless the user's code looks at the
    environment: it may set a variable, such as MUJOCO_GL, that must precede the import.
    """
    libraries: dict[str, None] = {}
    own: dict[str, ModuleType] = {}
    due = list(dict.fromkeys(_home(each) for each in code if not _is_own_closure(each)))
    for name in due:
        if name in libraries or name in own or name == "__main__" or name not in sys.modules:
            continue
        if is_library(name):
            libraries[name] = None
        else:
            own[name] = sys.modules[name]
            due += name.rpartition(".")[0], *_imports(own[name])
    if with_envs:
        functions = (each.__code__ for each in code if type(each) is FunctionType)
        words = {word for each in functions for word in _words(each)}
        if words.isdisjoint(("environ", "putenv")) and not any(map(_uses_environ, own.values())):
            libraries |= dict.fromkeys(_env_modules(words, pickles))
    return list(libraries)


def import_libraries(names: Sequence[str]) -> None:
    for name in names:
        with contextlib.suppress(Exception):  # If it is needed after all, the worker's own import says why.
            importlib.import_module(name)


def _home(code: Any) -> str:
    if issubclass(type(code), ModuleType):
        return str(vars(code).get("__name__"))
    return str(code.__module__) if issubclass(type(code), type | FunctionType) else ""


def _is_own_closure(code: Any) -> bool:
    """A lambda or a local definition travels by value, with all that it refers to, so no worker imports its
    module. A library's is likely to import more of that library when it runs."""
    is_local = issubclass(type(code), type | FunctionType) and "<" in code.__qualname__
    return is_local and not is_library(_home(code))


def _imports(module: ModuleType) -> set[str]:
    """Not a package's submodules: they are its attributes whoever imported them."""
    return {
        home for name, x in vars(module).copy().items() if (home := _home(x)) != f"{module.__name__}.{name}"
    }


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _words(constant)


def _uses_environ(module: ModuleType) -> bool:
    try:
        return bool(re.search(r"\b(environ|putenv)\b", inspect.getsource(module)))
    except (OSError, TypeError):
        return False


def _env_modules(words: set[str], pickles: Iterable[bytes]) -> Iterator[str]:
    text = bytearray()
    for pickled in pickles:
        text += pickled[: _MOST_BYTES - len(text)]
    versioned = {match.decode() for match in re.findall(rb"-v\d+", text)}
    for env_id, spec in gymnasium.registry.items():
        named = env_id in words or (env_id[env_id.rfind("-") :] in versioned and env_id.encode() in text)
        entry = spec.entry_point
        module = entry.partition(":")[0] if isinstance(entry, str) else _home(entry)
        if named and module and _is_published(module.partition(".")[0]):
            yield module


def _is_published(package: str) -> bool:
    if package in sys.modules:
        return is_library(package)
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and is_library_file(package, spec.origin))
