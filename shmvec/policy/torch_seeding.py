"""Seeds torch for an episode, even if the env or the policy first imports it in the middle of that."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

T = TypeVar("T")

_due_seed: ContextVar[int | None] = ContextVar("due_seed", default=None)


def seed_torch(seed: int) -> None:
    """Seed its CPU generator: now if it is loaded, or else when `run_seeding_torch` sees it imported."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
    else:
        _due_seed.set(seed)


def run_seeding_torch(function: Callable[..., T], *args: Any) -> T:
    """`function(*args)`. If that imports torch, torch starts from the last seed that `seed_torch` got."""
    finder = _TorchFinder()
    try:
        _due_seed.set(None)
        sys.meta_path.insert(0, finder)
        return function(*args)
    finally:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)


class _TorchFinder:
    """Lets the other finders find torch, and stands in for its loader until it is run."""

    _searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _SeedingLoader(spec.loader)
        return spec


class _SeedingLoader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        if (seed := _due_seed.get()) is not None:
            seed_torch(seed)
