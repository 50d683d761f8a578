"""The one walk over all that a policy holds, from which come its weights, plain values and generators."""

import copy
import enum
import operator
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any, NamedTuple

import numpy as np

from shmvec.policy.jax_values import jit_source
from shmvec.policy.referenced_variables import is_library_class, variables
from shmvec.policy.tensors import is_torch_module, uncompiled

#: Values that hold nothing, and that nothing can change in place.
PLAIN = bool, int, float, str, NoneType, enum.Enum, np.number, np.bool_

_CLOSED_PACKAGES = "builtins.", "gymnasium.", "gym.", "logging.", "torch.optim."


class Part(NamedTuple):
    """Something that a value refers to."""

    name: Any  #: Its share of a dotted name, which may be "".
    key: Any  #: Tells it from the other parts of that value, and is the same in a copy of it.
    value: Any
    write: Callable[[Any], None] | None = None  #: Puts another value in its place.


#: The parts that lead from a policy to something that it holds. The first is the policy itself.
Way = tuple[Part, ...]


def name_of(way: Way) -> str:
    return ".".join(filter(None, [f"{part.name}" for part in way]))


def keys_of(way: Way) -> tuple[Any, ...]:
    return tuple([part.key for part in way])


def parts(value: Any) -> Iterator[Part]:
    """The items of a container, the variables of code, or the attributes of any other object."""
    if isinstance(value, Mapping):
        mutable = isinstance(value, MutableMapping)
        for key, item in value.items():
            yield Part(key, key, item, partial(operator.setitem, value, key) if mutable else None)
    elif isinstance(value, list | tuple | deque):  # Numbers in these are mostly histories, which can be long.
        yield from (Part(k, k, item) for k, item in enumerate(value) if not isinstance(item, PLAIN))
    elif isinstance(value, MethodType):
        yield from (Part("", key, getattr(value, key)) for key in ("__self__", "__func__"))
    elif isinstance(value, partial):
        yield from (Part("", key, getattr(value, key)) for key in ("func", "args", "keywords"))
    elif (source := jit_source(value)) is not None:
        yield Part("__wrapped__", "__wrapped__", source)
    elif isinstance(value, FunctionType | type):
        for variable, held in variables(value):  # A class and its base may each have one of a name.
            owner = getattr(variable.owner, "__qualname__", variable.owner.__name__)
            yield Part(variable.name, (owner, variable.kind, variable.name), held, variable.set)
    elif not (isinstance(value, ModuleType) or _is_closed(type(value))):
        yield from _attributes(value)


def _is_closed(cls: type) -> bool:
    return f"{cls.__module__}.".startswith(_CLOSED_PACKAGES) and (
        cls.__module__ != "builtins" or is_library_class(cls)
    )


def _attributes(value: Any) -> Iterator[Part]:
    state: Any = object.__getstate__(value)
    in_dict, in_slots = state if isinstance(state, tuple) else (state, None)
    if in_dict and is_torch_module(value):  # Most of its attributes are empty tables of hooks.
        in_dict = {
            k: v for k, v in in_dict.items() if not (k[0] == "_" and isinstance(v, dict | set) and not v)
        }
    for name, held in (in_dict or {}).items():  # Both writes go round a frozen class's `__setattr__`.
        yield Part(name, name, held, partial(operator.setitem, vars(value), name))
    for name, held in (in_slots or {}).items():
        yield Part(name, name, held, partial(object.__setattr__, value, name))
    if not is_library_class(type(value)):
        yield Part("", "__class__", type(value))


def walk(
    policy: Any, parts_of: Callable[[Any], Iterable[Part]] = parts, repeat: Container[int] = ()
) -> Iterator[Way]:
    """The way from `policy` to all that it holds, depth first.

    Each object is reached once, except for plain values and those whose id is in `repeat` by then.
    """
    due: list[Way] = [(Part("", "", policy),)]
    seen: dict[int, Any] = {}  # The value is kept so that its id stays its own.
    while due:
        way = due.pop()
        if isinstance(value := uncompiled(way[-1].value), PLAIN):
            yield way
        elif id(value) not in seen or (id(value) in repeat and all(p.value is not value for p in way[:-1])):
            seen[id(value)] = value
            yield way
            due += reversed([(*way, part) for part in parts_of(value)])


def replace(holder: Any, keys: tuple[Any, ...], new: Any, shared: Container[int]) -> Any:
    """Put `new` where `keys` lead from `holder`. Returns `holder`, or a copy that is to take its place.

    A copy is made of a tuple or a frozen mapping, and of a container whose id is in `shared`.
    """
    if not keys:
        return new
    key, holder_as_given, holder = keys[0], holder, uncompiled(holder)
    part = next(each for each in parts(holder) if each.key == key)
    if (child := replace(part.value, keys[1:], new, shared)) is part.value:
        return holder_as_given
    if id(holder) in shared:
        return replace(copy.copy(holder), (key,), child, ())
    if part.write is not None:
        part.write(child)
    elif isinstance(holder, list | deque):
        holder[key] = child
    elif isinstance(holder, partial):
        state: Any = {"func": holder.func, "args": holder.args, "keywords": holder.keywords, key: child}
        holder.__setstate__((*state.values(), vars(holder)))  # type: ignore[attr-defined]
    elif isinstance(holder, tuple):
        return getattr(holder, "_make", type(holder))((*holder[:key], child, *holder[key + 1 :]))
    elif isinstance(holder, Mapping):
        return type(holder)({**holder, key: child})  # type: ignore[call-arg]
    else:
        raise TypeError(f"a {type(holder).__name__} holds it, and cannot be changed")
    return holder_as_given
