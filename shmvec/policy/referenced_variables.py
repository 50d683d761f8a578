"""The variables that code refers to: closures, defaults, globals and class attributes.

cloudpickle sends imported code by name, without these, and cannot put new values into code that a worker
already has. So they are listed here, and travel as data.
"""

import contextlib
import dis
import enum
import functools
import sys
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from shmvec.ownership import is_library
from shmvec.policy.jax_values import jit_source
from shmvec.policy.tensors import uncompiled

CODE = FunctionType, type, ModuleType
UNSET = object()


class Variable(NamedTuple):
    """A place that code reads. `owner` is a function, a class or a module."""

    owner: Any
    kind: str  #: "attribute", "global" or "cell".
    name: str

    def get(self) -> Any:
        if self.kind == "global":
            return self.owner.__globals__.get(self.name, UNSET)
        if self.kind == "cell":
            with contextlib.suppress(ValueError):
                return self._cell().cell_contents
            return UNSET
        if self.name in ("__defaults__", "__kwdefaults__"):
            return getattr(self.owner, self.name)
        return vars(self.owner).get(self.name, UNSET)

    def set(self, value: Any) -> None:
        if self.kind == "cell":
            if value is UNSET:
                del self._cell().cell_contents
            else:
                self._cell().cell_contents = value
        elif self.kind == "global":
            if value is UNSET:
                self.owner.__globals__.pop(self.name, None)
            else:
                self.owner.__globals__[self.name] = value
        elif value is not UNSET:
            setattr(self.owner, self.name, value)
        elif self.name in vars(self.owner):
            delattr(self.owner, self.name)

    def _cell(self) -> Any:
        return self.owner.__closure__[self.owner.__code__.co_freevars.index(self.name)]


def is_library_class(cls: type) -> bool:
    """A class that `exec` defined in a scope without a name has "builtins" as its module."""
    if cls.__module__ == "builtins" and any(type(member) is FunctionType for member in vars(cls).values()):
        return False
    return is_library(cls.__module__)


def variables(code: Any) -> Iterator[tuple[Variable, Any]]:
    """The variables of a function or a class, with their values. Those of a class include its methods'."""
    return _with_values(_of_class(code) if isinstance(code, type) else _of_function(code))


def all_variables(code: Sequence[Any]) -> Iterator[tuple[Variable, Any]]:
    """Those of a list of functions, classes and modules, which may grow meanwhile. Some may come twice.

    A module can reach a function as an argument or in an attribute, as in `self.config.RATE`. So each of
    its variables counts whose name any of the code uses.
    """
    names, modules, done = dict[str, None](), list[ModuleType](), 0
    while done < len(code):
        fresh, done = code[done:], len(code)
        for each in fresh:
            if not isinstance(each, ModuleType):
                yield from variables(each)
                names.update(dict.fromkeys(_used_names(each)))
            elif each.__name__ != "__main__" and not is_library(each.__name__):
                modules.append(each)
        yield from _with_values(Variable(module, "attribute", name) for module in modules for name in names)


def _used_names(code: Any) -> Iterator[str]:
    functions = [code]
    if isinstance(code, type):
        own = (base for base in code.__mro__ if not is_library_class(base))
        functions = [part for base in own for value in vars(base).values() for part in _functions(value)]
    for function in map(uncompiled, functions):
        if isinstance(function, FunctionType) and not is_library(function.__globals__.get("__name__")):
            yield from (name for name in _names(function.__code__)[1] if not name.startswith("__"))


def _functions(member: Any) -> list[Any]:
    """What may be the code of a method, a property or the like."""
    if not hasattr(type(member), "__get__"):
        return []
    return [
        member,
        jit_source(member),
        *(getattr(member, each, None) for each in ("__func__", "fget", "func")),
    ]


def _with_values(found: Iterator[Variable]) -> Iterator[tuple[Variable, Any]]:
    for variable in found:
        # A sentinel is compared by identity, so a copy would not do. UNSET is one.
        if type(value := variable.get()) is not object and type(value).__module__ != "dataclasses":
            yield variable, value


def _of_class(cls: type) -> Iterator[Variable]:
    for base in cls.__mro__:
        if is_library_class(base) or issubclass(base, enum.Enum):
            continue
        for name, value in list(vars(base).items()):
            if parts := _functions(value):
                for part in parts:
                    yield from _of_function(part, by_name="<locals>" not in base.__qualname__)
            elif not name.startswith(("__", "_abc_")):
                yield Variable(base, "attribute", name)


def _of_function(function: Any, by_name: bool = False) -> Iterator[Variable]:
    """`by_name`: it is part of a class that other processes import, with globals of their own."""
    if not isinstance(function := uncompiled(function), FunctionType):
        return
    code, home = function.__code__, function.__globals__.get("__name__")
    library = is_library(home)
    # A library's closure counts if it was made at run time, or decorates a function or object of the user's.
    decorates = not is_library(function.__module__) or type(vars(function).get("__wrapped__")) is MethodType
    if not library or decorates or "<locals>" in function.__qualname__:
        yield from (Variable(function, "cell", name) for name in code.co_freevars if name != "__class__")
    if library or code.co_qualname.startswith("__create_fn__."):  # `dataclass` generated the latter.
        return
    for name in "__defaults__", "__kwdefaults__", *vars(function):
        if getattr(function, name) is not None and name not in ("__wrapped__", "__isabstractmethod__"):
            yield Variable(function, "attribute", name)
    global_names, all_names = _names(code)
    module = sys.modules.get(home or "")
    imported = by_name and home != "__main__" and getattr(module, "__dict__", None) is function.__globals__
    own = [
        Variable(module, "attribute", name) if imported else Variable(function, "global", name)
        for name in global_names
    ]
    yield from own
    # `model.net`, where `model` is another of the user's modules.
    cells = [Variable(function, "cell", name) for name in code.co_freevars]
    modules = [each.get() for each in (*own, *cells)] + [sys.modules.get(name) for name in all_names]
    seen = set()
    for other in modules:
        if isinstance(other, ModuleType) and other not in seen and not is_library(other.__name__):
            seen.add(other)
            found = [Variable(other, "attribute", name) for name in all_names if not name.startswith("__")]
            modules += [each.get() for each in found]
            yield from found


@functools.lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The globals that code reads, and every name in it, nested code included."""
    read = [op.argval for op in dis.get_instructions(code) if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")]
    every = list(code.co_names)
    if "getattr" in read:  # As in `getattr(config, "RATE", 0.1)`.
        every += [constant for constant in code.co_consts if isinstance(constant, str)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names(constant)
            read += inner[0]
            every += inner[1]
    return tuple(name for name in dict.fromkeys(read) if not name.startswith("__")), tuple(
        dict.fromkeys(every)
    )
