"""Where an object is in a stack. The same path in another stack leads to its counterpart."""

import dis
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
ATOMS = {type(None), bool, int, float, str, bytes, np.float32, np.float64, np.int64, np.bool_}
_COMPILERS = "jax", "jaxlib", "llvmlite", "numba"  # Their objects lead to large caches, and to no state.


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
        value = next((child for name, child in _children(value, skip=()) if name == step), MISSING)
    return value


def describe(layers: Sequence[Any], path: Path) -> str:
    steps = path[1:] if len(path) < 16 else (*path[1:7], " ... ", *path[-6:])
    return type(layers[path[0]]).__name__ + "".join(steps)


def is_importable(definition: Any) -> bool:
    """Whether its module and name lead to this class or function, in any process."""
    module = getattr(definition, "__module__", "")
    return module not in SCRIPTS and named(module, definition.__qualname__) is definition


def named(module: str, name: str) -> Any:
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    return found


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions defined inside it."""
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from nested_code(each)


@functools.lru_cache(4096)
def names_used(code: CodeType, *operations: str) -> tuple[str, ...]:
    """The variables that these bytecode operations are applied to, here or in a function inside."""
    instructions = (each for inner in nested_code(code) for each in dis.get_instructions(inner))
    return tuple(dict.fromkeys(each.argval for each in instructions if each.opname in operations))


def globals_used(function: FunctionType) -> dict[str, Any]:
    names = function.__globals__
    used = names_used(function.__code__, "LOAD_GLOBAL", "LOAD_NAME")
    return {name: names[name] for name in used if name in names}


def has_importable_globals(function: FunctionType) -> bool:
    """False for a function of the script, and for one that came by value with globals of its own."""
    name = function.__globals__.get("__name__", "")
    return name not in SCRIPTS and getattr(sys.modules.get(name), "__dict__", None) is function.__globals__


def contents_of(cell: CellType) -> tuple[Any, ...]:
    """Its one value, or none."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _children(value: Any, skip: Any = ATOMS) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        for position, (key, child) in enumerate(dict.items(value)):
            if type(child) not in skip:
                yield f"[{key!r}]" if type(key) in ATOMS else f".values()[{position}]", child
            if type(key) not in ATOMS:
                yield f".keys()[{position}]", key
    elif issubclass(kind, list | tuple | deque | set | frozenset) or (
        kind is np.ndarray and value.dtype == object
    ):
        items = value.flat if kind is np.ndarray else value
        yield from ((f"[{index}]", child) for index, child in enumerate(items) if type(child) not in skip)
    if kind not in (dict, list, tuple, np.ndarray):
        yield from ((f".{name}", child) for name, child in _members(value).items() if type(child) not in skip)


def _members(value: Any) -> dict[str, Any]:
    kind = type(value)
    if issubclass(kind, type):
        return {} if is_importable(value) else {**vars(value), "__bases__": value.__bases__}
    if kind is FunctionType:
        return {} if is_importable(value) else _variables(value)
    if kind is MethodType:
        return {"__self__": value.__self__, "__func__": value.__func__}
    if kind is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if kind in (staticmethod, classmethod):
        return {"__func__": value.__func__}
    if kind is property:
        return {"fget": value.fget, "fset": value.fset}
    if issubclass(kind, ModuleType) or kinds.package_of(kind) in _COMPILERS or kinds.is_equipment(value):
        return {}
    return kinds.attributes(value) | {"__class__": kind}


def _variables(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {} if has_importable_globals(function) else globals_used(function)
    variables |= {name: value for name, cell in cells for value in contents_of(cell)}
    return {
        **{f"<variable {name}>": value for name, value in variables.items()},
        **vars(function),
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
    }
