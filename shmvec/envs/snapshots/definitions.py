"""Classes and functions that cannot be imported: those of the script, local ones and lambdas.

A state only names them. They are looked up in the env that it is loaded into, so loading defines nothing.
"""

import functools
import hashlib
import marshal
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from shmvec.envs.snapshots import paths
from shmvec.errors import UsageError


def name_of(definition: Any) -> str:
    return f"{_module(definition.__module__)}:{definition.__qualname__}"


def _module(name: Any) -> str:
    return "__main__" if name in paths.SCRIPTS else str(name)


class SavedCode(NamedTuple):
    module: str
    name: str
    variables: tuple[str, ...]  #: Those that it has captured.
    digest: bytes
    python: str
    marshalled: bytes  #: For a function that the other env does not know, such as one from `set_attr`.
    needs: list[str]  #: The globals that it uses.

    @classmethod
    def of(cls, function: FunctionType) -> "SavedCode":
        code, names = function.__code__, function.__globals__
        return cls(
            _module(names.get("__name__")),
            code.co_qualname,
            code.co_freevars,
            _digest(code),
            sys.implementation.cache_tag,
            marshal.dumps(code),
            [name for name in dict.fromkeys(paths.global_names(code)) if name in names],
        )


@functools.lru_cache(1024)
def _digest(code: CodeType) -> bytes:
    """Of what the code does, wherever it stands in its file."""
    constants = [
        _digest(each)
        if type(each) is CodeType
        else sorted(map(repr, each))
        if type(each) is frozenset
        else each
        for each in code.co_consts
    ]
    return hashlib.blake2b(repr((code.co_code, code.co_names, constants)).encode(), digest_size=8).digest()


class Definitions:
    """Those that a live stack reaches. It is searched only as far as needed."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._rest = (
            value for _, value in paths.walk(layers) if issubclass(type(value), type | FunctionType)
        )
        self._met: list[Any] = []

    def find_class(self, name: str) -> type:
        for each in self._all():
            if isinstance(each, type) and name_of(each) == name:
                return each
        if isinstance(found := _named(*name.split(":")), type):
            return found
        raise UsageError(
            f"the state holds an instance of {name}, and this env's code does not use such a class; "
            "define it at the top level of a module that can be imported"
        )

    def find_code(self, saved: SavedCode) -> tuple[CodeType, dict[str, Any] | None]:
        """The code as it is defined now, and its globals; or else the saved code, and None."""
        namesakes = {}
        for code, names in self._codes(saved):
            if (code.co_qualname, code.co_freevars) == (saved.name, saved.variables):
                if _digest(code) == saved.digest:
                    return code, names
                namesakes[code] = names
        if len(namesakes) == 1 and not saved.name.endswith("<lambda>"):  # It has been edited since.
            return namesakes.popitem()
        if saved.python != sys.implementation.cache_tag:
            raise UsageError(
                f"the state holds the function {saved.name}, which this env does not have, "
                f"compiled for {saved.python}; load it with that version of Python"
            )
        return marshal.loads(saved.marshalled), None

    def _codes(self, saved: SavedCode) -> Iterator[tuple[CodeType, dict[str, Any]]]:
        for each in self._all():
            if type(each) is FunctionType and _module(each.__globals__.get("__name__")) == saved.module:
                yield from ((code, each.__globals__) for code in _nested(each.__code__))
        if type(outer := _named(saved.module, saved.name.partition(".<locals>")[0])) is FunctionType:
            yield from ((code, outer.__globals__) for code in _nested(outer.__code__))

    def _all(self) -> Iterator[Any]:
        yield from self._met
        for each in self._rest:
            self._met.append(each)
            yield each


def _named(module: str, name: str) -> Any:
    return functools.reduce(lambda x, part: getattr(x, part, None), name.split("."), sys.modules.get(module))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _nested(each)
