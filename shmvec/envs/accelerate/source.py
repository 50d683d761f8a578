"""Identifies a function by its source text, which unlike its bytecode is the same on every Python."""

import functools
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_DOCSTRING = re.compile(r'(?<=:\n)\s*r?""".*?"""', re.DOTALL)


def text_of(function: Any) -> str | None:
    """Its name and source without docstrings, or None unless it runs just what its module's file says."""
    if isinstance(function, property):
        function = function.fget
    if type(function) is not FunctionType:
        return None
    return _text(function.__code__, function.__globals__.get("__name__", ""))


@functools.cache
def _text(code: CodeType, module: str) -> str | None:
    lines, codes = _read(module)
    if code not in codes:
        return None
    start = end = code.co_firstlineno - 1
    while lines[end].lstrip().startswith("@"):
        end += 1
    # It goes on to the next line that is indented no further, unless that closes its signature.
    beyond = re.compile(rf" {{0,{len(lines[start]) - len(lines[start].lstrip())}}}[^\s)#]")
    end = next((at for at in range(end + 1, len(lines)) if beyond.match(lines[at])), len(lines))
    return f"{module}:{code.co_qualname}\n" + _DOCSTRING.sub("", "\n".join(lines[start:end])).rstrip()


@functools.cache
def _read(module: str) -> tuple[list[str], set[CodeType]]:
    """The lines of a module's file, and all the code that they compile to."""
    try:
        loader: Any = sys.modules[module].__loader__
        return loader.get_source(module).split("\n"), set(_nested(loader.get_code(module)))
    except Exception:  # A script, a frozen program, or a file that has gone.
        return [], set()


def _nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested(constant)
