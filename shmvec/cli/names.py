"""Finds what a name on the command line stands for: an env id, or something in a module or a file."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import importlib.util
import json
import keyword
import operator
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from shmvec.errors import ShmvecError

# Families whose ids exist only once their package is imported: a pattern, the module, its name on PyPI.
_FAMILIES = (
    (r"ALE/|\w+(NoFrameskip|Deterministic)(-v\d+)?$", "ale_py", "ale-py"),
    (r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    (r"Fetch|PointMaze_|AntMaze_|AdroitHand", "gymnasium_robotics", "gymnasium-robotics"),
)


class Found(NamedTuple):
    value: Any
    setup: list[str]  #: The statements that `source` needs before it.
    source: str  #: An expression for the value. For an id, it is the argument of `gymnasium.make`.
    spec: gym.envs.registration.EnvSpec | None = None  #: For an id.


def find_env(name: str) -> Found:
    """For an id, `module:id`, `module:factory` or `file.py:factory`. It builds no env."""
    if name.startswith("shmvec/") and ":" not in name:
        return _compiled(name)
    place, colon, target = name.rpartition(":")
    if _is_file(name) or (colon and not target):
        path = name.removesuffix(":")
        raise ShmvecError(f"name a factory in {path!r} too, as in {f'{path}:make_env'!r}")
    if not colon:
        return _bare_id(name)
    module = _module(place)
    if found := _member(module, target):
        return found
    try:
        spec = _spec(target)
    except gym.error.Error:
        raise ShmvecError(f"{_lacks(module, place, target)}; nor is that a registered env id") from None
    if _is_file(place):
        return _registered(spec, target, module.setup)
    return _registered(spec, name, [])  # `gymnasium.make` imports the module, in each worker too.


def find_wrapper(name: str) -> Found:
    """For `module.Wrapper`, `module:Wrapper` or `file.py:Wrapper`."""
    place, _, target = name.rpartition(":" if ":" in name else ".")
    if not (place and target) or _is_file(name):
        example = f"gymnasium.wrappers.{name}" if name.isidentifier() else f"{name.rstrip('.:')}:Wrapper"
        raise ShmvecError(f"name a wrapper and where it is defined, as in {example!r}")
    module = _module(place)
    if not (found := _member(module, target)):
        raise ShmvecError(_lacks(module, place, target))
    return found


def absolute(name: str) -> str:
    """The same name for any process, wherever an env has moved its working directory."""
    place, _, target = name.strip().rpartition(":")
    return f"{os.path.abspath(os.path.expanduser(place))}:{target}" if _is_file(place) else name.strip()


def suggestion(word: str, choices: Any) -> str:
    close = difflib.get_close_matches(word, [each for each in choices if not each.startswith("_")], 1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _compiled(name: str) -> Found:
    from shmvec.compiled.env import CompiledEnv  # Only now, since it loads numba.

    try:
        return Found(CompiledEnv.builtin(name), [], f"shmvec.CompiledEnv.builtin({json.dumps(name)})")
    except gym.error.Error as error:
        raise ShmvecError(str(error)) from None


def _bare_id(name: str) -> Found:
    for pattern, family, package in _FAMILIES:
        if re.match(pattern, name) and name not in gym.registry:
            with _importing(family, f"{name} needs it: pip install {package}"):
                importlib.import_module(family)
    if name not in gym.registry and re.search(r"-v[04]$", name):  # Atari's old ids, such as Pong-v4.
        with contextlib.suppress(ImportError):
            importlib.import_module("ale_py")
    try:
        spec = _spec(name)
    except gym.error.Error as error:
        if re.fullmatch(r"\w+(\.\w+)+", name):
            raise ShmvecError(f"{name!r} is no env id; for a factory, write module:factory") from None
        raise ShmvecError(f"unknown env id {name!r}: {' '.join(str(error).split())}") from None
    home = re.split("[.:]", str(spec.entry_point))[0]
    return _registered(spec, f"{home}:{name}" if home in (each[1] for each in _FAMILIES) else name, [])


def _spec(env_id: str) -> gym.envs.registration.EnvSpec:
    namespace, name, version = gym.envs.registration.parse_env_id(env_id)
    if version is None:  # As in `gymnasium.make`, that means the newest.
        version = gym.envs.registration.find_highest_version(namespace, name)
    return gym.spec(gym.envs.registration.get_env_id(namespace, name, version))


def _registered(spec: gym.envs.registration.EnvSpec, env_id: str, setup: list[str]) -> Found:
    source = json.dumps(env_id, ensure_ascii=False)
    return Found(functools.partial(gym.make, spec.id), ["import gymnasium", *setup], source, spec)


def _member(module: Found, path: str) -> Found | None:
    with contextlib.suppress(AttributeError):
        if _is_dotted_name(path):
            return Found(operator.attrgetter(path)(module.value), module.setup, f"{module.source}.{path}")
    return None


def _lacks(module: Found, place: str, target: str) -> str:
    return f"{place!r} has no {target!r}{suggestion(target, dir(module.value))}"


def _module(place: str) -> Found:
    """Modules are also looked for in the working directory, as `python -m` does."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if _is_file(place):
        return _file(Path(place))
    if not all(part.isidentifier() for part in place.split(".")):
        raise ShmvecError(f"{place!r} is neither a module's name nor a path that ends in .py")
    with _importing(place, "install it, run from the folder that holds it, or give its file's path"):
        return Found(importlib.import_module(place), [f"import {place}"], place)


@functools.cache
def _file(path: Path) -> Found:
    """The file as a module, so its main guard stays closed. Its neighbours import as they do for a script,
    and inside a package it has its full name, so that relative imports work too."""
    if not path.is_file():
        close = suggestion(path.name, [each.name for each in path.parent.glob("*.py")])
        raise ShmvecError(f"there is no file {str(path)!r}{close}")
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    usable = _is_dotted_name(name) and "." not in path.stem and not _is_taken(name.partition(".")[0], root)
    setup = ["import sys"]
    if usable:
        sys.path.insert(0, str(root))
        setup.append(f"sys.path.insert(0, {str(root)!r})")
    if not usable or root != path.parent:  # Last, so that nothing in it hides an installed module.
        sys.path.append(str(path.parent))
        setup.append(f"sys.path.append({str(path.parent)!r})")
    with _importing(repr(str(path)), "install what it needs; relative imports need an __init__.py beside it"):
        if usable:
            return Found(importlib.import_module(name), [*setup, f"import {name}"], name)
        name = re.sub(r"\W", "_", f"_{path.stem}_py")
        loading = f"{name} = types.SimpleNamespace(**runpy.run_path({str(path)!r}))"
        return Found(_load(name, path), ["import runpy", "import types", *setup, loading], name)


def _is_taken(package: str, folder: Path) -> bool:
    """Whether that name already means a module from elsewhere, as it does for a file called `random.py`."""
    spec = None if package == "__main__" else importlib.util.find_spec(package)
    if spec is None or spec.origin is None:  # The latter is a folder that is no package.
        return package in sys.modules
    own = (folder / f"{package}.py").resolve(), (folder / package / "__init__.py").resolve()
    return Path(spec.origin).resolve() not in own


def _load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # The path ends in .py.
    if getattr(sys.modules.get(name), "__file__", None) != str(path):  # Unpickling may have imported it.
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


@contextlib.contextmanager
def _importing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise ShmvecError(f"cannot import {what} ({' '.join(str(error).split())}); {fix}") from None
    except SystemExit:
        raise ShmvecError(
            f'{what} exits when it is imported; put what it runs under `if __name__ == "__main__":`'
        ) from None


def _is_file(place: str) -> bool:
    return place.endswith(".py")


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() and not keyword.iskeyword(part) for part in text.split("."))
