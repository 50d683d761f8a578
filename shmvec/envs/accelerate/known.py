"""Tells whether an object is of a stock class, unpatched, in a version that the tests have verified."""

import hashlib
import itertools
import sys
from collections.abc import Callable, Sequence
from inspect import getattr_static
from types import FunctionType
from typing import Any

from shmvec.envs.accelerate.methods import Methods, is_fast, overridden
from shmvec.envs.accelerate.source import text_of


class Known:
    """A class of another library, and the versions of its code that a fast method may stand in for.

    Args:
        path: "module:class", by the module that defines it. Nothing is imported.
        functions: What the fast methods replace, skip or rely on: the class's methods and properties by name,
            and anything else as "module:function" or "module:class.method".
        digests: What `digest` gave for each version that the tests cover.
    """

    def __init__(self, path: str, functions: Sequence[str], digests: Sequence[str]) -> None:
        self.path, self.digests = path, digests
        self.functions = [name if ":" in name else f"{path}.{name}" for name in functions]

    def matches(self, instance: Any) -> bool:
        """Whether it is of exactly this class, in a verified version, with no method of its own."""
        return _is_verified(self, type(instance)) and all(
            is_fast(getattr(instance, name)) for name in overridden(instance)
        )

    def digest(self) -> str | None:
        """Of the source of `functions` as they are now; None if one is missing or has no source."""
        texts = [text_of(find(name)) for name in self.functions]
        return None if None in texts else hashlib.blake2b(repr(texts).encode(), digest_size=6).hexdigest()


#: `rule(layer, beneath, above)` gives a layer's fast methods, or None to leave it as it is.
Rule = Callable[[Any, list[Any], list[Any]], Methods | None]

RULES: dict[str, list[tuple[Known, Rule]]] = {}
_verdicts: dict[Known, bool] = {}


def accelerates(*classes: Known) -> Callable[[Rule], Rule]:
    """Register a rule for the layers that match any of these."""

    def register(rule: Rule) -> Rule:
        for stock in classes:
            RULES.setdefault(stock.path, []).append((stock, rule))
        return rule

    return register


def path_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find(path: str) -> Any:
    """What "module:name" or "module:class.name" is now; None if it is missing or not imported."""
    return getattr_static(*_place(path), None)


def _place(path: str) -> tuple[Any, str]:
    module, _, names = path.partition(":")
    owner, _, name = names.rpartition(".")
    return find(f"{module}:{owner}") if owner else sys.modules.get(module), name


class Watch:
    """The functions of the classes that have matched since `forget_verdicts`, as they are now."""

    def __init__(self) -> None:
        matched = [stock for stock, verdict in list(_verdicts.items()) if verdict]
        places = [_place(path) for path in {path for stock in matched for path in stock.functions}]
        self._owners, self._names = [owner for owner, _ in places], [name for _, name in places]
        self._functions = self._read()

    def changed(self) -> bool:
        """Whether one has been patched. This takes about a microsecond."""
        return self._read() != self._functions

    def _read(self) -> list[Any]:
        return [*map(getattr, self._owners, self._names, itertools.repeat(None))]


def forget_verdicts() -> None:
    """Look at the classes again, since they may have been patched."""
    _verdicts.clear()


def _is_verified(stock: Known, cls: type) -> bool:
    if path_of(cls) != stock.path or cls is not find(stock.path):
        return False
    if (verdict := _verdicts.get(stock)) is None:
        intact = not any(map(_is_patched, cls.__mro__))
        verdict = _verdicts[stock] = intact and stock.digest() in stock.digests
    return verdict


def _is_patched(cls: type) -> bool:
    functions = [value.fget if isinstance(value, property) else value for value in vars(cls).values()]
    return any(
        type(function) is FunctionType and function.__globals__.get("__name__") != cls.__module__
        for function in functions
    )


def closure_of(function: Any, maker: Any) -> dict[str, Any] | None:
    """The variables that `function` has captured, if it was defined inside the function `maker`."""
    code = getattr(function, "__code__", None)
    if type(function) is not FunctionType or not any(code is each for each in maker.__code__.co_consts):
        return None
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return {name: cell.cell_contents for name, cell in cells}
