"""Compiles a user's function into a loop over envs, and explains what went wrong if it cannot."""

import dis
import inspect
import linecache
import re
import secrets
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np

from shmvec.compiled import loops
from shmvec.compiled.cached import cached_kernel
from shmvec.compiled.fingerprint import fingerprint
from shmvec.compiled.streams import put_methods_before_fields
from shmvec.errors import ShmvecError

#: The arguments of a user's functions.
ARGUMENTS = {
    "reset": ("state", "params", "rng"),
    "step": ("state", "params", "action", "rng"),
    "observe": ("state", "params", "obs"),
}

# Bounds checks vanish for constant indices. Python's error model would test each divisor, and so
# keep the loop from vectorising. There is no fastmath: a row's result must not depend on whether
# it fell into the vector part of a run.
_OPTIONS: Any = {"forceinline": True, "boundscheck": True, "error_model": "numpy", "_nrt": True}
_ROWS, _RUNS = numba.types.int64[::1], numba.types.uint64[:, ::1]

_compiled: dict[str, Any] = {}


def compile_loop(role: str, function: FunctionType, columns: Sequence[np.dtype[Any]]) -> Any:
    """The loop of that name in `loops`, around `function`, for arrays of these dtypes."""
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise ShmvecError(
            "a compiled env runs only compiled, but NUMBA_DISABLE_JIT is set; unset it, or use a Python env"
        )
    digest = fingerprint(function, *columns)
    name = f"{role}_{digest or secrets.token_hex(12)}"
    if name in _compiled:
        return _compiled[name]
    put_methods_before_fields()
    inner = numba.njit(_copy(function, f"{name}_inner", function.__globals__), **_OPTIONS)
    # numba names cache files and symbols after the function, so each copy gets its own.
    loop = _copy(getattr(loops, role), name, vars(loops) | {"function": inner})
    kernel: Any = cached_kernel(loop) if digest else numba.njit(loop, nogil=True)
    # A loop that counted references to its arrays would keep them, and so the ring, if an env raised.
    kernel.targetoptions["_nrt"] = False
    records = [numba.from_dtype(dtype) for dtype in columns]
    try:
        kernel.compile((_ROWS if role == "reset" else _RUNS, _ROWS, *(record[::1] for record in records)))
    except Exception as error:
        raise _explain(role, function, records, error) from None
    kernel.disable_compile()
    if digest:
        _compiled[name] = kernel
    return kernel


def plain_function(role: str, given: Callable[..., Any]) -> FunctionType:
    """The Python function behind `given`, once it is seen to take the arguments of its role."""
    function = getattr(given, "py_func", given)
    expected = f"{role}({', '.join(ARGUMENTS[role])})"
    if not isinstance(function, FunctionType):
        raise TypeError(f"{role} must be a plain function {expected}, not {given!r}")
    try:
        inspect.signature(function).bind(*ARGUMENTS[role])
    except TypeError:
        found = f"{function.__name__}{inspect.signature(function)}"
        raise TypeError(f"{role} is called as {expected}, but is defined as {found}") from None
    return function


def _copy(function: FunctionType, name: str, namespace: dict[str, Any]) -> FunctionType:
    copy = FunctionType(function.__code__, namespace, name, function.__defaults__, function.__closure__)
    copy.__qualname__, copy.__module__ = name, function.__module__
    return copy


def _explain(role: str, function: FunctionType, records: Sequence[Any], error: Exception) -> ShmvecError:
    """Compiles the function by itself, since the loop's error buries the cause under its own frames."""
    given = dict(zip(ARGUMENTS[role], records, strict=False))
    arguments = [kind.typeof("value") if name in ("action", "obs") else kind for name, kind in given.items()]
    alone = numba.njit(function, **_OPTIONS)
    try:
        alone.compile(tuple(arguments))
    except KeyError as missing:  # All that numba says of a field that a record lacks.
        cause = f"there is no field {missing}\n{_fields(given)}\n{_use_of(missing.args[0], function)}"
        return ShmvecError(f"the env's {role} does not compile: {cause}")
    except Exception as report:
        return ShmvecError(f"the env's {role} does not compile: {_summary(str(report), given)}")
    returned = alone.nopython_signatures[0].return_type
    if role == "step" and not loops.is_outcome(returned):
        fix = "it must return (reward, terminated): a number and a bool"
    elif role != "step" and returned != numba.types.none:
        fix = f"it must write into `{'obs' if role == 'observe' else 'state'}` and return nothing"
    else:
        return ShmvecError(f"the env's {role} does not compile: {error}")
    code = function.__code__
    place = _place(code.co_filename, code.co_firstlineno)
    return ShmvecError(f"the env's {role} returns {returned}, but {fix}\n{place}")


def _summary(report: str, given: dict[str, Any]) -> str:
    """The innermost cause in numba's report, the user's line, and a hint for the usual mistakes."""
    report = re.sub(r"\x1b\[[0-9;]*m", "", report)
    lines = [line.strip() for line in report.splitlines() if line.strip()]
    cause = next((line for line in lines if not line.startswith("Failed in")), report)
    if cause.endswith(":"):
        cause += " " + next((line[4:] for line in lines if line.startswith(">>> ")), "")
    for name, kind in given.items():
        cause = cause.replace(str(kind), f"`{name}`")
    if re.match(r"Untyped global name .*'function'", cause):
        cause += "; decorate that function with @numba.njit"
    elif "Field" in cause:
        cause += "\n" + _fields(given)
    if place := re.search(r'File "(.+)", line (\d+)', report):
        cause += "\n" + _place(place[1], int(place[2]))
    return cause


def _fields(given: dict[str, Any]) -> str:
    names = {record: ", ".join(given[record].dtype.names).lstrip("_") for record in ("state", "params")}
    names["rng"] = "random(), uniform(low, high), integers(low, high), normal(loc, scale)"
    return "\n".join(f"`{record}` has: {listed or 'nothing'}" for record, listed in names.items())


def _use_of(attribute: str, function: FunctionType) -> str:
    """Where the function first names that attribute; its own first line if a helper does."""
    code = function.__code__
    uses = (
        use for use in dis.get_instructions(code) if use.argval == attribute and use.opcode in dis.hasname
    )
    line = next((use.positions.lineno for use in uses if use.positions), None)
    return _place(code.co_filename, line or code.co_firstlineno)


def _place(path: str, line: int) -> str:
    return f'  File "{path}", line {line}\n    {linecache.getline(path, line).strip()}'.rstrip()
