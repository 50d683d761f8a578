"""Saves a stack of layers, and restores it in place."""

import functools
import itertools
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any

from shmvec.envs.access import layers
from shmvec.envs.snapshots import kinds
from shmvec.envs.snapshots.definitions import name_of
from shmvec.envs.snapshots.graph import Reader, Writer
from shmvec.errors import UsageError


def save(env: Any) -> bytes:
    """The state of the env and all its wrappers, compressed. The env does not change.

    Raises:
        CannotSave: A layer holds something whose state cannot be captured exactly.
    """
    stack = _stack(env)
    graph = Writer(stack).write([_state_of(layer) for layer in stack])
    return zlib.compress(pickle.dumps((_identity(stack), graph), 5), 1)


def loader(env: Any, data: bytes) -> Callable[[], None]:
    """Decode and check what `save` gave. Nothing changes until the result is called, once.

    Raises:
        UsageError: The state is of another env.
    """
    stack = _stack(env)
    identity, graph = pickle.loads(zlib.decompress(data))
    for what, own in _identity(stack).items():
        if identity[what] != own:
            raise UsageError(
                f"the state is of an env with the {what} {identity[what]}, but this one has {own}"
            )
    reader = Reader(stack, graph)
    states = reader.load()

    def restore() -> None:
        for each in reader.restores:
            each()
        for layer, state in zip(stack[::-1], states[::-1], strict=True):
            if _supplies_state(layer):
                layer.load_state_dict(state)
            else:
                kept = {name: x for name, x in kinds.attributes(layer).items() if kinds.is_equipment(x)}
                kinds.set_attributes(layer, state | kept)

    return restore


def libraries(env: Any) -> dict[str, str]:
    """The versions of the libraries that the layers come from, by the name that is imported."""
    packages = {kinds.package_of(cls) for layer in _stack(env) for cls in type(layer).__mro__} | {"numpy"}
    return {name: version for name in sorted(packages) if (version := _version(name))}


@functools.cache
def _version(package: str) -> str | None:
    version = getattr(sys.modules.get(package), "__version__", None)
    return version if isinstance(version, str) else None


def _stack(env: Any) -> list[Any]:
    return [env, *itertools.takewhile(lambda x: hasattr(x, "step"), itertools.islice(layers(env), 1, None))]


def _supplies_state(layer: Any) -> bool:
    return all(hasattr(type(layer), name) for name in ("state_dict", "load_state_dict"))


def _state_of(layer: Any) -> Any:
    return layer.state_dict() if _supplies_state(layer) else kinds.attributes(layer)


def _identity(stack: list[Any]) -> dict[str, Any]:
    return {"layers": [name_of(type(layer)) for layer in stack]}
