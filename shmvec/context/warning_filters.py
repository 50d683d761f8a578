"""The trainer's warning filters. Categories go by name, so that a worker imports nothing for their sake."""

import builtins
import warnings
from typing import Any

Filter = tuple[Any, ...]


def capture_filters() -> list[Filter]:
    return [(action, text, _name(kind), *place) for action, text, kind, *place in warnings.filters]


def apply_filters(filters: list[Filter]) -> None:
    warnings.resetwarnings()
    warnings.filters += [(action, text, _category(*name), *place) for action, text, name, *place in filters]  # type: ignore[operator]


def _name(category: Any) -> tuple[str, str]:
    return getattr(category, "__module__", ""), getattr(category, "__qualname__", "")


class _ByName(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _name(cls) in map(_name, subclass.__mro__)


def _category(module: str, name: str) -> Any:
    if module == "builtins" and hasattr(builtins, name):
        return getattr(builtins, name)
    return _ByName(name, (Warning,), {"__module__": module, "__qualname__": name})
