"""Tells whether an object is of a stock class, unpatched, in a version that the tests have verified."""

import functools
import hashlib
import sys
from collections.abc import Callable, Sequence
from inspect import getattr_static
from types import FunctionType
from typing import Any

from shmvec.envs.accelerate.methods import Methods, is_fast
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
        self._functions = [name if ":" in name else f"{path}.{name}" for name in functions]

    def matches(self, instance: Any) -> bool:
        """Whether it is of exactly this class, in a verified version, with no method of its own."""
        return type(instance) is _verified_class(self) and all(
            is_fast(vars(instance)[name], instance) for name in overridden(instance)
        )

    def digest(self) -> str | None:
        """Of the source of `functions` as they are now; None if one is missing or has no source."""
        texts = [text_of(find(name)) for name in self._functions]
        return None if None in texts else hashlib.blake2b(repr(texts).encode(), digest_size=6).hexdigest()


#: `rule(layer, beneath, above)` gives a layer's fast methods, or None to leave it as it is.
Rule = Callable[[Any, list[Any], list[Any]], Methods | None]

RULES: dict[str, list[tuple[Known, Rule]]] = {}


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
    module, _, names = path.partition(":")
    found: Any = sys.modules.get(module)
    for name in names.split("."):
        found = getattr_static(found, name, None)
    return found


def overridden(instance: Any) -> set[str]:
    """The methods of its class that the instance has another value for."""
    return _method_names(type(instance)) & getattr(instance, "__dict__", {}).keys()  # type: ignore[arg-type]


def forget_verdicts() -> None:
    """Look at the classes again, since they may have been patched."""
    _verified_class.cache_clear()


@functools.cache
def _verified_class(stock: Known) -> type | None:
    cls = find(stock.path)
    if not isinstance(cls, type) or path_of(cls) != stock.path or any(map(_is_patched, cls.__mro__)):
        return None
    return cls if stock.digest() in stock.digests else None


def _is_patched(cls: type) -> bool:
    functions = [value.fget if isinstance(value, property) else value for value in vars(cls).values()]
    return any(
        type(function) is FunctionType and function.__globals__.get("__name__") != cls.__module__
        for function in functions
    )


@functools.cache
def _method_names(cls: type) -> set[str]:
    return {name for base in cls.__mro__ for name, value in vars(base).items() if callable(value)}
