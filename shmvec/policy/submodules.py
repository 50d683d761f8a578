"""A quicker way for cloudpickle to find the submodules that a function needs, such as `scipy.stats`.

Its own reads all of `sys.modules` for each package that the function refers to. With torch loaded, that takes
longer than all the rest of a snapshot. The cloudpickle module itself is left as it is.
"""

import sys
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cloudpickle import cloudpickle


def _find_submodules(code: CodeType, values: Iterable[Any]) -> list[ModuleType]:
    """The loaded modules that `code` can name by a chain of attributes from one of `values`."""
    names = [value.__name__ for value in values if isinstance(value, ModuleType)]
    given = len(names)
    for package in names:  # The list grows.
        names += [name for each in code.co_names if (name := f"{package}.{each}") in sys.modules]
    return [sys.modules[name] for name in names[given:]]


def _with_globals(function: Any, **names: Any) -> FunctionType:
    return FunctionType(function.__code__, function.__globals__ | names, argdefs=function.__defaults__)


class FindsSubmodules(cloudpickle.Pickler):  # type: ignore[misc]
    """A version of cloudpickle that lacks these private functions is used as it is."""

    if hasattr(cloudpickle, "_function_getstate") and hasattr(
        cloudpickle.Pickler, "_dynamic_function_reduce"
    ):
        _dynamic_function_reduce = _with_globals(
            cloudpickle.Pickler._dynamic_function_reduce,
            _function_getstate=_with_globals(
                cloudpickle._function_getstate, _find_imported_submodules=_find_submodules
            ),
        )
