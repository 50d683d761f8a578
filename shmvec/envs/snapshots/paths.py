"""Where an object is in a stack. The same path in another stack leads to its counterpart."""

import functools
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from shmvec.envs.snapshots import kinds

#: The depth of a layer, and then steps such as ".model" and "[0]".
Path = tuple[Any, ...]

MISSING: Any = object()
SCRIPTS = "__main__", "__mp_main__"
_ATOMS = {type(None), bool, int, float, str, bytes, np.float32, np.float64, np.int64, np.bool_}


def walk(layers: Sequence[Any]) -> Iterator[tuple[Path, Any]]:
    """Each object that the layers reach, once, by its shortest path."""
    due = deque[tuple[Path, Any]](((depth,), layer) for depth, layer in enumerate(layers))
    seen = {id(layer): layer for layer in layers}
    yield from tuple(due)
    while due:
        path, value = due.popleft()
        for step, child in _children(value):
            if id(child) not in seen:
                seen[id(child)] = child
                due.append(((*path, step), child))
                yield due[-1]


def find(layers: Sequence[Any], values: Iterable[Any]) -> dict[int, Path]:
    """The paths of those of `values` that have one, by id."""
    wanted, found = set(map(id, values)), dict[int, Path]()
    for path, value in walk(layers) if wanted else ():
        if id(value) in wanted:
            found[id(value)] = path
            if len(found) == len(wanted):
                break
    return found


def follow(layers: Sequence[Any], path: Path | None) -> Any:
    """What is at the end of the path, or `MISSING`."""
    if path is None:
        return MISSING
    value = layers[path[0]]
    for step in path[1:]:
        value = next((child for name, child in _children(value) if name == step), MISSING)
    return value


def describe(layers: Sequence[Any], path: Path) -> str:
    return type(layers[path[0]]).__name__ + "".join(path[1:])


def is_importable(definition: Any) -> bool:
    """Whether its module and name lead to this class or function, in any process."""
    found: Any = None if definition.__module__ in SCRIPTS else sys.modules.get(definition.__module__)
    for name in definition.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is definition


def global_names(code: CodeType) -> list[str]:
    """The globals that the code may use. The names of attributes are among them."""
    inner = [name for each in code.co_consts if type(each) is CodeType for name in global_names(each)]
    return [*code.co_names, *inner]


def _children(value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for position, (key, child) in enumerate(dict.items(value)):
            if type(child) not in _ATOMS:
                yield f"[{key!r}]" if type(key) in _ATOMS else f".values()[{position}]", child
            if type(key) not in _ATOMS:
                yield f".keys()[{position}]", key
    elif issubclass(kind, list | tuple | deque | set | frozenset):
        yield from ((f"[{index}]", child) for index, child in enumerate(value) if type(child) not in _ATOMS)
    elif kind is np.ndarray and value.dtype == object:
        yield ".flat", list(value.flat)
    if kind not in (dict, list, tuple, np.ndarray):
        yield from (
            (f".{name}", child) for name, child in _members(value).items() if type(child) not in _ATOMS
        )


def _members(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, type):
        return {} if is_importable(value) else {**vars(value), "__bases__": value.__bases__}
    if kind is FunctionType:
        return {} if is_importable(value) else _variables(value)
    if kind is CellType:
        return {"cell_contents": contents[0]} if (contents := contents_of(value)) else {}
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind in (staticmethod, classmethod):
        return {"__func__": value.__func__}
    if kind is property:
        return {"fget": value.fget, "fset": value.fset}
    if issubclass(kind, ModuleType) or kinds.is_equipment(value):
        return {}
    return kinds.attributes(value) | {"__class__": kind}


def _variables(function: FunctionType) -> dict[str, Any]:
    code, names = function.__code__, function.__globals__
    used = global_names(code) if function.__module__ in SCRIPTS or not has_module_globals(function) else ()
    return {
        **dict(zip(code.co_freevars, function.__closure__ or (), strict=True)),
        **{f"__globals__[{name!r}]": names[name] for name in used if name in names},
        **vars(function),
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
    }


def has_module_globals(function: FunctionType) -> bool:
    """False for a function that came by value, with globals of its own."""
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is function.__globals__


def contents_of(cell: CellType) -> tuple[Any, ...]:
    """Its one value, or none."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()
