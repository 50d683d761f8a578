"""Turns a command's ENV argument into an env factory."""

from __future__ import annotations

import functools
import importlib
import itertools
import json
import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, cast

import gymnasium as gym

from shmvec.envs.adapters import adapt
from shmvec.envs.block import BlockFactory
from shmvec.envs.index import build_as, env_index
from shmvec.errors import ShmvecError, UsageError
from shmvec.workers.factories import common_block_factory

ENV_HELP = "a Gymnasium id (CartPole-v1), or module:factory for a function or class that makes an env"

# Families whose ids exist only once their package is imported: prefixes, module, name on PyPI.
_FAMILIES = (
    (("ALE/",), "ale_py", "ale-py"),
    (("MiniGrid-", "BabyAI-"), "minigrid", "minigrid"),
    (("Fetch", "PointMaze_", "AntMaze_", "AdroitHand"), "gymnasium_robotics", "gymnasium-robotics"),
)

_built_here = itertools.count()


@dataclass(frozen=True)
class EnvFactory:
    """Makes the env that `name` stands for. Only the name is pickled: each process imports for itself."""

    name: str

    def __call__(self) -> Any:
        try:
            index = env_index()
        except UsageError:  # No pool is building it, but a command or a peer.
            index = next(_built_here)
        try:
            return build_as(index, resolve(self.name))
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            raise ShmvecError(f"{self.name} needs a package that is missing: {_one_line(error)}") from error


def load_factory(name: str) -> Callable[[], Any]:
    """The factory for a Gymnasium id, `module:id` or `module:factory`. It builds no env.

    Modules are also looked for in the working directory, as `python -m` does.
    """
    if ":" in name and os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    factory = resolve(name)
    return factory if isinstance(factory, BlockFactory) else EnvFactory(name)


def load_gymnasium_factory(name: str) -> Callable[[], Any]:
    """As `load_factory`, with the Gymnasium API. Compiled and batched envs stay unwrapped, for pools."""
    factory = load_factory(name)
    return factory if isinstance(factory, BlockFactory) else functools.partial(as_gymnasium, factory)


def as_gymnasium(factory: Callable[[], Any]) -> Any:
    """The factory's env with the Gymnasium API, for code that supports no other."""
    env = factory()
    try:
        return adapt(env)
    except TypeError as error:
        raise ShmvecError(str(error)) from None


def factory_source(name: str) -> tuple[list[str], str]:
    """The modules to import, and an expression for the factory that `name` stands for."""
    module_name, _, target = name.rpartition(":")
    if module_name and (found := _attribute(importlib.import_module(module_name), target)) is not None:
        return [module_name], f"{module_name}.{target}" + "[0]" * isinstance(found, list)
    if name.startswith("shmvec/"):
        return [], f"shmvec.CompiledEnv.builtin({json.dumps(name)})"
    # With a module before the id, `gymnasium.make` imports it, in each worker too.
    family = next((f"{module}:" for prefixes, module, _ in _FAMILIES if name.startswith(prefixes)), "")
    return ["gymnasium"], f"lambda: gymnasium.make({json.dumps(family + name, ensure_ascii=False)})"


def resolve(name: str) -> Callable[[], Any]:
    module_name, colon, target = name.rpartition(":")
    if name.startswith("shmvec/"):
        from shmvec.compiled.env import CompiledEnv  # Only now, since it loads numba.

        try:
            return CompiledEnv.builtin(name)
        except gym.error.Error as error:
            raise ShmvecError(str(error)) from None
    if not colon:
        for prefixes, family, package in _FAMILIES:
            if name.startswith(prefixes) and name not in gym.registry:
                _import(family, f"{name} needs it: pip install {package}")
        return _registered(name, "")
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise ShmvecError(f"{module_name!r} is no module name; write my_package.envs:make_env, not a path")
    module = _import(module_name, "install it, or run from the folder that holds it")
    factory: Callable[[], Any] | list[Any] | None = _attribute(module, target)
    if factory is None:
        return _registered(target, f"module {module_name!r} has no {target!r}, and that is an ")
    if isinstance(factory, list) and factory and (block_factory := common_block_factory(factory)):
        return cast(Callable[[], Any], block_factory)  # What `batched` returns.
    if not callable(factory):
        raise ShmvecError(f"{name} is of type {type(factory).__name__}; name a function that makes an env")
    return factory


def _attribute(module: ModuleType, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        return None


def _registered(env_id: str, context: str) -> Callable[[], Any]:
    try:
        namespace, name, version = gym.envs.registration.parse_env_id(env_id)
        if version is None:  # As in `gymnasium.make`, that means the newest.
            version = gym.envs.registration.find_highest_version(namespace, name)
        spec = gym.spec(gym.envs.registration.get_env_id(namespace, name, version))
    except gym.error.Error as error:
        raise ShmvecError(f"{context}unknown env id {env_id!r}: {_one_line(error)}") from None
    return functools.partial(gym.make, spec.id)


def _import(module_name: str, fix: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise ShmvecError(f"cannot import {module_name} ({_one_line(error)}); {fix}") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
