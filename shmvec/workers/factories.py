"""Env factories, and their way from the parent into a worker."""

import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium

from shmvec.envs.block import Block, BlockFactory
from shmvec.envs.index import build_as
from shmvec.envs.python import PythonBlock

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


def build_block(
    factories: Sequence[Factory], envs: range, before: Callable[[int], None], accelerate: bool
) -> Block:
    """Build the block of `envs`, calling `before(row)` ahead of each construction."""
    if maker := common_block_factory(factories):
        before(0)
        block = maker.make_block(envs)
    else:
        builders = [functools.partial(build_as, *pair) for pair in zip(envs, factories, strict=True)]
        block = PythonBlock(builders, before)
    if accelerate and isinstance(block, PythonBlock):
        block.accelerate()
    return block


def pack_registry(pack: Callable[[Any], bytes]) -> list[bytes]:
    """The parent's Gymnasium registrations, which a clean interpreter would not have."""
    packed = []
    for spec in list(gymnasium.registry.values()):
        # Only a worker that asks for this id will miss it, and Gymnasium then says so.
        with contextlib.suppress(Exception):
            packed.append(pack(dataclasses.replace(spec, entry_point=_by_name(spec.entry_point))))
    return packed


def _by_name(entry_point: Any) -> Any:
    """A "module:name" string where possible, so that workers import only the envs that they use."""
    if isinstance(entry_point, str):  # No worker can import the script.
        module, _, name = entry_point.partition(":")
        return vars(sys.modules[module]).get(name, entry_point) if module == "__main__" else entry_point
    module, name = getattr(entry_point, "__module__", "__main__"), getattr(entry_point, "__qualname__", "")
    importable = module != "__main__" and getattr(sys.modules.get(module), name, None) is entry_point
    return f"{module}:{name}" if importable else entry_point


def unpack_registry(packed: Sequence[bytes], unpack: Callable[[bytes], Any]) -> dict[str, Any]:
    # A package that registers its envs on import finds them there already.
    warnings.filterwarnings("ignore", message=".*Overriding environment")
    specs = {}
    for payload in packed:
        try:
            spec = unpack(payload)
        except Exception:
            continue
        specs[spec.id] = spec
    return specs
