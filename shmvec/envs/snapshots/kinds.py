"""Which objects are an env's state, which stay with the live env, and which cannot be saved."""

import contextlib
import functools
import io
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, TypeVar

import numpy as np

from shmvec.envs.accelerate.methods import own_state, refill
from shmvec.errors import UsageError
from shmvec.pickling.sharing import is_shared, views_shared_memory

_T = TypeVar("_T")


class CannotSave(UsageError):
    """An env holds something whose state cannot be captured exactly."""


#: Classes, as "package:name", whose instances show or report what an env does, and do not decide it.
_EQUIPMENT = {
    "_csv:writer", "_thread:RLock", "_thread:lock", "csv:DictWriter", "logging:Handler", "logging:Logger",
    "logging:LoggerAdapter", "tempfile:TemporaryDirectory", "tempfile:_TemporaryFileWrapper",
    "dm_control:Contexts", "dm_control:NamedIndexStructs", "gymnasium:BaseRender", "gymnasium:MujocoRenderer",
    "gymnasium:VideoRecorder", "matplotlib:Artist", "mujoco:GLContext", "mujoco:Handle", "mujoco:MjrContext",
    "mujoco:MjvCamera", "mujoco:MjvOption", "mujoco:MjvPerturb", "mujoco:MjvScene", "mujoco:Renderer",
    "pygame:Clock", "pygame:Font", "pygame:Sound", "pygame:Surface", "pygame:Window",
    "stable_baselines3:Logger", "stable_baselines3:ResultsWriter", "tensorboardX:SummaryWriter",
    "torch:SummaryWriter", "tqdm:tqdm",
}  # fmt: skip
#: Classes, and whole packages, that may pickle with no error, but whose state lies outside Python.
_NATIVE = {
    "Box2D", "pybullet_utils", "pymunk", "_socket:socket", "_thread:_local", "builtins:SwigPyObject",
    "ctypes:CDLL", "multiprocessing:BaseProcess", "multiprocessing:_ConnectionBase", "subprocess:Popen",
    "threading:Thread",
}  # fmt: skip
#: Modules that keep a simulation in their own globals. An env has no more than a number to show for it.
SIMULATING_MODULES = "pybullet", "libsumo", "traci"
#: The pickling methods of these leave out the attributes of a subclass.
_DROP_ATTRIBUTES = {"collections:Counter", "collections:defaultdict", "numpy:ndarray", "random:Random"}
#: The packages whose own pickling methods are taken to keep all state.
_EXACT = sys.stdlib_module_names | {"jax", "jaxlib", "numba", "numpy", "pandas", "scipy", "shmvec", "torch"}
_DEFINED_IN_C = 1 << 7 | 1 << 8  # The flags of a type that cannot be instantiated, and of an immutable one.
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"


def per_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.lru_cache(1024)(function)


def package_of(cls: type) -> str:
    return str(getattr(cls, "__module__", "builtins")).partition(".")[0]  # SWIG's types have none.


@per_class
def names_of(cls: type) -> frozenset[str]:
    """The package and the "package:name" of the class and its bases. To compare these imports nothing."""
    return frozenset(
        name for base in cls.__mro__ for name in (package_of(base), f"{package_of(base)}:{base.__name__}")
    )


def is_equipment(value: Any) -> bool:
    """Whether it is a renderer, a log, a lock, or shared with other processes. Loading leaves these alone."""
    test = _equipment_test(type(value))
    return test(value) if callable(test) else test


@per_class
def _equipment_test(cls: type) -> bool | Callable[[Any], bool]:
    names = names_of(cls)
    if not names.isdisjoint(_EQUIPMENT):
        return True
    if issubclass(cls, io.IOBase) and not issubclass(cls, io.BytesIO | io.StringIO):
        return lambda file: bool(file.closed or file.writable())  # In a file to read, the position is state.
    if issubclass(cls, np.ndarray):
        return lambda array: views_shared_memory(array) and getattr(array, "mode", None) != "c"
    return (
        names.isdisjoint(_NATIVE)
        and not names.isdisjoint(("multiprocessing", "_ctypes", "torch"))
        and is_shared
    )


@per_class
def objection_to(cls: type) -> str | None:
    """Why instances cannot be saved, even though pickle might take them."""
    names = names_of(cls)
    if not names.isdisjoint(_NATIVE):
        return "its state lies outside Python"
    if is_saved_by_attributes(cls) and hasattr(cls, "__del__") and not hasattr(cls, "step"):
        return "it has a __del__, so it owns something outside Python"
    return None


def loses_attributes(value: Any) -> bool:
    cls = type(value)
    is_subclass = package_of(cls) not in _EXACT and not names_of(cls).isdisjoint(_DROP_ATTRIBUTES)
    return is_subclass and not _hook_owner(cls, outside=_EXACT) and bool(attributes(value))


@per_class
def is_python(cls: type) -> bool:
    """Whether an instance has no state but its attributes."""
    return cls is not object and not any(
        base.__flags__ & _DEFINED_IN_C or type(vars(base).get("__new__")) is BuiltinFunctionType
        for base in cls.__mro__[:-1]
        if package_of(base) != "typing"
    )


@per_class
def is_saved_by_attributes(cls: type) -> bool:
    """Whether to pass over the class's pickling methods. Many leave state out, as `EzPickle`'s do."""
    return is_python(cls) and _hook_owner(cls) not in _EXACT


def _hook_owner(cls: type, outside: frozenset[str] = frozenset()) -> str | None:
    """The package of the nearest class that has pickling methods."""
    owners = (package_of(base) for base in cls.__mro__[:-1] if not vars(base).keys().isdisjoint(_HOOKS))
    return next((package for package in owners if package not in outside), None)


def attributes(value: Any) -> dict[str, Any]:
    """What is in its `__dict__` and its slots, without fast methods."""
    found = own_state(value) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        with contextlib.suppress(AttributeError):
            found[name] = slot.__get__(value)
    return found


def set_attributes(value: Any, state: dict[str, Any]) -> None:
    """Make these its only attributes. None of the class's code runs."""
    if slots := _slots(type(value)):
        for name, slot in slots.items():
            slot.__set__(value, state.get(name))
            if name not in state:
                slot.__delete__(value)
        state = {name: each for name, each in state.items() if name not in slots}
    if type(value).__dictoffset__:
        refill(value, state)


@per_class
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }
