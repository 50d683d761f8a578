"""Env factories, and their way from the parent into a worker."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium

from shmvec.envs.block import Block, BlockFactory, EnvsFailed
from shmvec.envs.python import PythonBlock
from shmvec.ipc.codec import ParentCodec, WorkerCodec

Factory = Callable[[], Any]


def check_factories(env_fns: Any) -> list[Factory]:
    try:
        factories = list(env_fns)
    except TypeError:
        raise TypeError(
            f"env_fns must be a list of functions that each build an env, not {env_fns!r}"
        ) from None
    if not factories:
        raise NoFactories("env_fns is empty; pass at least one function that builds an env")
    for index, factory in enumerate(factories):
        if not callable(factory):
            raise TypeError(
                f"env_fns[{index}] is a {type(factory).__name__}, not a function that builds an env; "
                'pass one such as `lambda: gymnasium.make("CartPole-v1")`'
            )
    return factories


class NoFactories(ValueError, IndexError):
    """Gymnasium raises IndexError for an empty list."""


def common_block_factory(factories: Sequence[Factory]) -> BlockFactory | None:
    first = factories[0]
    if isinstance(first, BlockFactory) and all(other is first or other == first for other in factories):
        return first
    return None


def build_block(factories: Sequence[Factory], envs: range, before: Callable[[int], None]) -> Block:
    """Build the block of `envs`, calling `before(row)` ahead of each construction."""
    if maker := common_block_factory(factories):
        before(0)
        return maker.make_block(envs)

    def announced() -> Iterator[Factory]:
        for row, factory in enumerate(factories):
            before(row)
            yield factory

    return PythonBlock(announced())


def pack_factories(factories: Sequence[Factory]) -> list[bytes]:
    """Pickle each by itself, or `[lambda: env] * n` would arrive as one shared env."""
    codec = ParentCodec()
    distinct = {id(factory): factory for factory in factories}
    packed = {key: codec.dumps(factory) for key, factory in distinct.items()}
    return [packed[id(factory)] for factory in factories]


def unpack_factories(packed: Sequence[bytes]) -> list[Factory]:
    factories: list[Factory] = []
    for row, payload in enumerate(packed):
        try:
            shared = row and payload is packed[0] and isinstance(factories[0], BlockFactory)
            factories.append(factories[0] if shared else WorkerCodec().loads(payload))
        except Exception as error:
            raise EnvsFailed({row: error}) from None
    return factories


def pack_registry() -> list[bytes]:
    """The parent's Gymnasium registrations, which a clean interpreter would not have."""
    return [payload for spec in list(gymnasium.registry.values()) if (payload := _pack_spec(spec))]


def _pack_spec(spec: Any) -> bytes | None:
    try:
        return ParentCodec().dumps(dataclasses.replace(spec, entry_point=_by_name(spec.entry_point)))
    except Exception:
        return None  # Only a worker that asks for this id will miss it, and Gymnasium then says so.


def _by_name(entry_point: Any) -> Any:
    """A "module:name" string where possible, so that workers import only the envs that they use."""
    module, name = getattr(entry_point, "__module__", "__main__"), getattr(entry_point, "__qualname__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is entry_point
    return f"{module}:{name}" if importable else entry_point


def unpack_registry(packed: Sequence[bytes]) -> dict[str, Any]:
    # A package that registers its envs on import finds them there already.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    specs = {}
    for payload in packed:
        try:
            spec = WorkerCodec().loads(payload)
        except Exception:
            continue
        specs[spec.id] = spec
    return specs
