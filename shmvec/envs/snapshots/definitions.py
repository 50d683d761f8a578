"""Classes and functions that cannot be imported: those of the script, local ones and lambdas.

A state only names them. They are looked up in the env that it is loaded into, so loading defines nothing.
"""

import argparse
import functools
import hashlib
import marshal
import sys
from collections.abc import Iterator, Sequence
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from shmvec.envs.snapshots import kinds, paths
from shmvec.errors import UsageError

#: Captured variables of these types are taken as settings, unless a method assigns to them.
_SETTINGS = *paths.ATOMS, type, FunctionType, ModuleType, argparse.Namespace


def name_of(definition: Any) -> str:
    return f"{_module(getattr(definition, '__module__', ''))}:{definition.__qualname__}"


def _module(name: Any) -> str:
    return "__main__" if name in paths.SCRIPTS else str(name)


def methods_of(cls: type) -> Iterator[FunctionType]:
    """The functions in the class's own body."""
    for member in vars(cls).values():
        function: Any = member.fget if type(member) is property else member
        function = function.__func__ if type(function) in (staticmethod, classmethod) else function
        if type(function) is FunctionType:
            yield function


def captured_state(layers: Sequence[Any]) -> dict[tuple[str, str], CellType]:
    """The variables of an enclosing function that the layers' methods use, by class and name."""
    local = [cls for layer in layers for cls in type(layer).__mro__ if "<locals>" in cls.__qualname__]
    return {
        (name_of(cls), name): cell
        for cls in local
        for method in methods_of(cls)
        for name, cell in zip(method.__code__.co_freevars, method.__closure__ or (), strict=True)
        if name in paths.names_used(method.__code__, "STORE_DEREF")
        or not all(issubclass(type(value), _SETTINGS) for value in paths.contents_of(cell))
    }


@kinds.per_class
def _global_names(cls: type) -> list[tuple[dict[str, Any], str]]:
    """The globals that its methods use. Those of Gymnasium and of Python hold no constant of an env's."""
    if kinds.package_of(cls) in ("gymnasium", "shmvec", *sys.stdlib_module_names):
        return []
    return [(method.__globals__, name) for method in methods_of(cls) for name in paths.globals_used(method)]


def variables_of(cls: type) -> dict[str, Any]:
    """The class's attributes, and the globals that its methods use."""
    return {**{name: names.get(name) for names, name in _global_names(cls)}, **vars(cls)}


class SavedCode(NamedTuple):
    module: str
    name: str
    variables: tuple[str, ...]  #: Those that it has captured.
    digest: bytes
    python: str
    marshalled: bytes  #: For a function that the other env does not have, such as one from `set_attr`.

    @classmethod
    def of(cls, function: FunctionType) -> "SavedCode":
        code, module = function.__code__, _module(function.__globals__.get("__name__"))
        python = sys.implementation.cache_tag
        return cls(module, code.co_qualname, code.co_freevars, _digest(code), python, marshal.dumps(code))


@functools.lru_cache(1024)
def _digest(code: CodeType) -> bytes:
    """Of what the code does, wherever it stands in its file."""
    constants = [_digest(each) if type(each) is CodeType else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if type(each) is frozenset else each for each in constants]
    return hashlib.blake2b(repr((code.co_code, code.co_names, constants)).encode(), digest_size=8).digest()


class Definitions:
    """Those that a live stack reaches. It is searched only as far as needed."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._met: list[Any] = [cls for layer in layers for cls in type(layer).__mro__]
        self._rest = (x for _, x in paths.walk(layers) if issubclass(type(x), type | FunctionType))

    def find_class(self, name: str) -> type:
        for each in self._all():
            if isinstance(each, type) and name_of(each) == name:
                return each
        if isinstance(found := paths.named(*name.split(":")), type):
            return found
        raise UsageError(
            f"the state holds an instance of {name}, and this env's code does not use such a class; "
            "define it at the top level of a module that can be imported"
        )

    def find_code(self, saved: SavedCode) -> tuple[CodeType, dict[str, Any] | None]:
        """The code as it is defined now, and its globals; or else the saved code, and None."""
        namesakes = {}
        for function in self._functions(saved):
            for code in paths.nested_code(function.__code__):
                if (code.co_qualname, code.co_freevars) == (saved.name, saved.variables):
                    if _digest(code) == saved.digest:
                        return code, function.__globals__
                    namesakes[code] = function.__globals__
        # It has been edited since. Lambdas share their name, so one of those may be another function.
        if len(namesakes) == 1 and not saved.name.endswith("<lambda>"):
            return namesakes.popitem()
        if saved.python != sys.implementation.cache_tag:
            raise UsageError(
                f"the state holds the function {saved.name}, which this env does not have, "
                f"compiled for {saved.python}; load it with that version of Python"
            )
        return marshal.loads(saved.marshalled), None

    def _functions(self, saved: SavedCode) -> Iterator[FunctionType]:
        for each in self._all():
            if type(each) is FunctionType and _module(each.__globals__.get("__name__")) == saved.module:
                yield each
        if type(outer := paths.named(saved.module, saved.name.partition(".<locals>")[0])) is FunctionType:
            yield outer

    def _all(self) -> Iterator[Any]:
        yield from self._met
        for each in self._rest:
            self._met.append(each)
            yield each
