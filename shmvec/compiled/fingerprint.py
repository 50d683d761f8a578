"""Names a function by everything that its compiled code depends on.

numba's own cache looks only at the file that holds a function. It would serve stale code once a
helper or a constant changed elsewhere, and has no file to look at in a notebook.
"""

import dis
import enum
import hashlib
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.extending import is_jitted

from shmvec.compiled.trig import sincos
from shmvec.errors import ShmvecError

# What comes from these changes only with the versions of Python, numba and numpy.
_LIBRARIES = {"builtins", "cmath", "math", "_operator", "operator", "numba", "numpy"}
# shmvec's code that goes into every kernel. numba itself watches loops.py.
_SOURCES = "kernels.py", "streams.py", "trig.py"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.dtype, numba.types.Type)
# Stands for a value whose effect on compiled code cannot be told from the outside. The walk goes on past
# it, since a global generator may come later.
_OPAQUE = object()


def fingerprint(function: FunctionType, *extras: Any) -> str | None:
    """A digest that changes whenever the compiled code might; None if there is no telling.

    Raises `ShmvecError` if the function draws from a global random generator.
    """
    parts = [*_function(function, [function]), *_value(extras, [])]
    if any(part is _OPAQUE for part in parts):
        return None
    parts += sys.version, numba.__version__, np.__version__
    parts += [Path(__file__).with_name(name).read_bytes() for name in _SOURCES]
    return hashlib.blake2b(repr(parts).encode(), digest_size=12).hexdigest()


def _function(function: FunctionType, seen: list[Any]) -> Iterator[Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    scope = function.__globals__ | {name: cell.cell_contents for name, cell in cells}
    yield from _value(function.__defaults__, seen)
    yield from _code(function.__code__, scope, seen)


def _helper(jitted: Any, seen: list[Any]) -> Iterator[Any]:
    declared = None if jitted._can_compile else jitted.signatures
    yield repr([jitted.targetoptions, jitted.locals, declared])
    yield from _function(jitted.py_func, seen)


def _code(code: CodeType, scope: dict[str, Any], seen: list[Any]) -> Iterator[Any]:
    yield code.co_code, code.co_names, code.co_varnames, code.co_argcount
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code(constant, scope, seen)
        else:
            yield sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)
    for name, value in _references(code, scope):
        if _is_global_generator(value):
            raise ShmvecError(
                f"{code.co_name} uses {name}, whose numbers all envs of a process share, so seeds would "
                "not reproduce; draw from the `rng` argument"
            )
        yield from _value(value, seen)


def _is_global_generator(value: Any) -> bool:
    """Most of their functions are methods of a hidden instance. The others are listed."""
    if isinstance(getattr(value, "__self__", None), np.random.RandomState | random.Random):
        return True
    return any(
        value is other for other in (random, np.random, np.random.ranf, np.random.sample, np.random.seed)
    )


def _references(code: CodeType, scope: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The outer variables that `code` reads, followed through modules: `np.pi` is the number."""
    found: tuple[str, Any] | None = None
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if found and isinstance(found[1], ModuleType) and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            found = f"{found[0]}.{name}", getattr(found[1], name, None)
        elif operation != "EXTENDED_ARG":
            if found:
                yield found
            outer = operation in ("LOAD_GLOBAL", "LOAD_DEREF") and name in scope
            found = (name, scope[name]) if outer else None


def _value(value: Any, seen: list[Any]) -> Iterator[Any]:
    if isinstance(value, enum.Enum):
        yield _OPAQUE
    elif isinstance(value, np.ndarray | np.generic):
        yield repr(value.dtype), value.shape, hashlib.blake2b(value.tobytes()).digest()
    elif isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, tuple):
        yield len(value), getattr(value, "_fields", None)
        for item in value:
            yield from _value(item, seen)
    elif value is sincos:
        yield "sincos"
    elif is_jitted(value) and value in seen:
        yield seen.index(value)
    elif is_jitted(value):
        seen.append(value)
        yield from _helper(value, seen)
    elif isinstance(value, np.ufunc) and value is vars(np).get(value.__name__):
        yield repr(value)
    elif callable(value) and str(getattr(value, "__module__", "")).partition(".")[0] in _LIBRARIES:
        name = getattr(value, "__qualname__", None)
        # One that is not found under its name was made by the library for the user.
        found = getattr(sys.modules.get(value.__module__), str(name), None) is value
        yield (value.__module__, name) if found else _OPAQUE
    else:
        yield _OPAQUE
