"""Which objects are an env's state, which stay with the live env, and which cannot be saved."""

import functools
import io
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any, TypeVar

from shmvec.envs.accelerate.methods import own_state
from shmvec.errors import UsageError
from shmvec.pickling.sharing import is_shared

_T = TypeVar("_T")


class CannotSave(UsageError):
    """An env holds something whose state cannot be captured exactly."""


#: Classes, as "package:name", whose instances show or report what an env does, and do not decide it.
_EQUIPMENT = {
    "_csv:writer", "_thread:RLock", "_thread:lock", "csv:DictWriter", "logging:Handler", "logging:Logger",
    "logging:LoggerAdapter", "tempfile:TemporaryDirectory", "tempfile:_TemporaryFileWrapper",
    "gymnasium:BaseRender", "gymnasium:MujocoRenderer", "gymnasium:VideoRecorder", "matplotlib:Artist",
    "mujoco:GLContext", "mujoco:Handle", "mujoco:MjrContext", "mujoco:MjvCamera", "mujoco:MjvOption",
    "mujoco:MjvPerturb", "mujoco:MjvScene", "mujoco:Renderer", "pygame:Clock", "pygame:Font", "pygame:Sound",
    "pygame:Surface", "pygame:Window", "stable_baselines3:Logger", "stable_baselines3:ResultsWriter",
    "tensorboardX:SummaryWriter", "torch:SummaryWriter", "tqdm:tqdm",
}  # fmt: skip
#: Classes, and whole packages, that may pickle with no error, but whose state lies elsewhere.
_ELSEWHERE = {
    "Box2D", "pybullet", "pybullet_utils", "pymunk", "builtins:SwigPyObject", "ctypes:CDLL", "_socket:socket",
    "multiprocessing:BaseProcess", "multiprocessing:_ConnectionBase", "subprocess:Popen", "threading:Thread",
    "threading:local", "_thread:_local",
}  # fmt: skip
#: The packages whose own pickling methods are known to keep all state.
_EXACT = sys.stdlib_module_names | {"jax", "jaxlib", "numba", "numpy", "pandas", "scipy", "shmvec", "torch"}
_DEFINED_IN_C = 1 << 7 | 1 << 8  # The flags of a type that cannot be instantiated, and of an immutable one.
_HOOKS = "__reduce__", "__reduce_ex__", "__getstate__", "__setstate__"


def _per_class(function: Callable[[Any], _T]) -> Callable[[Any], _T]:
    return functools.lru_cache(1024)(function)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


@_per_class
def names_of(cls: type) -> frozenset[str]:
    """ "package" and "package:name" of the class and its bases. With these, nothing has to be imported."""
    return frozenset(
        name for base in cls.__mro__ for name in (package_of(base), f"{package_of(base)}:{base.__name__}")
    )


def is_equipment(value: Any) -> bool:
    """Whether it is a renderer, a log, a lock, or shared with other processes. Loading leaves these alone."""
    if issubclass(type(value), io.IOBase) and type(value) not in (io.BytesIO, io.StringIO):
        return bool(value.closed or value.writable())  # The position in a file that is read is state.
    return not _EQUIPMENT.isdisjoint(names_of(type(value))) or (
        is_shared(value) and not lies_elsewhere(type(value))
    )


def lies_elsewhere(cls: type) -> bool:
    return not _ELSEWHERE.isdisjoint(names_of(cls))


@_per_class
def is_python(cls: type) -> bool:
    """Whether an instance has no state but its attributes."""
    return cls is not object and not any(
        base.__flags__ & _DEFINED_IN_C or type(vars(base).get("__new__")) is BuiltinFunctionType
        for base in cls.__mro__[:-1]
        if base.__module__ != "typing"
    )


@_per_class
def is_saved_by_attributes(cls: type) -> bool:
    """Whether to pass over the class's pickling methods. Many leave state out, as `EzPickle`'s do."""
    owners = [base for base in cls.__mro__[:-1] if not vars(base).keys().isdisjoint(_HOOKS)]
    return is_python(cls) and not (owners and package_of(owners[0]) in _EXACT)


def attributes(value: Any) -> dict[str, Any]:
    """What is in its `__dict__` and its slots, without fast methods."""
    found = own_state(value) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def set_attributes(value: Any, state: dict[str, Any]) -> None:
    """Make these its only attributes. None of the class's code runs."""
    slots = _slots(type(value))
    for name, slot in slots.items():
        if name in state:
            slot.__set__(value, state[name])
        elif name in attributes(value):
            slot.__delete__(value)
    if type(value).__dictoffset__:
        own = vars(value)
        own.clear()
        own.update({name: each for name, each in state.items() if name not in slots})


@_per_class
def _slots(cls: type) -> dict[str, Any]:
    return {
        name: slot
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if type(slot) is MemberDescriptorType
    }
