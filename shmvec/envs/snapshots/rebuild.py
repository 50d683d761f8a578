"""The functions that a state calls as it is unpickled. Stored states refer to them by name."""

import ctypes
import random
import sys
from types import CellType, FunctionType, MappingProxyType, MethodType
from typing import Any

import numpy as np

from shmvec.envs.snapshots import arrays, definitions, kinds, paths, sets
from shmvec.pickling.arrays import tensor_of


def global_generators() -> tuple[Any, ...]:
    """They belong to the process. An env may hold one, or a method such as `np.random.uniform`."""
    legacy = np.random.mtrand._rand
    torch = getattr(sys.modules.get("torch"), "default_generator", paths.MISSING)
    return random._inst, legacy, legacy._bit_generator, torch


def global_generator(index: int) -> Any:
    return global_generators()[index]


def constant(owner: type, name: str, cls: type, state: dict[str, Any]) -> Any:
    """The object that the code knows by this name, if it is as it was; else one that is."""
    value = definitions.variables_of(owner).get(name)
    if type(value) is not cls or repr(kinds.attributes(value)) != repr(state):
        return new(cls, state)
    return value


def new(cls: type, state: dict[str, Any] | None = None) -> Any:
    value: Any = object.__new__(cls)
    if state:
        kinds.set_attributes(value, state)
    return value


def share_dict(value: Any, attributes: dict[str, Any]) -> None:
    """As `value.__dict__ = attributes`, which a `SimpleNamespace` refuses."""
    ctypes.pythonapi.PyObject_GenericSetDict(ctypes.py_object(value), ctypes.py_object(attributes), None)


def fill_attribute_dict(value: dict[Any, Any], items: dict[Any, Any]) -> None:
    dict.update(value, items)
    share_dict(value, value)


def fill_set(value: set[Any], state: Any) -> None:
    attributes, contents = state
    kinds.set_attributes(value, attributes)
    sets.fill(value, contents)


def tensor(array: arrays.Array, dtype: Any, requires_grad: bool) -> Any:
    return tensor_of(array).view(dtype).detach().requires_grad_(requires_grad)


def set_grad(tensor: Any, grad: Any) -> None:
    tensor.grad = grad


def method(cls: type, name: str, owner: Any) -> Any:
    return MethodType(vars(cls)[name], owner)


def bind(function: Any, owner: Any) -> Any:
    return MethodType(function, owner)


def read_only(mapping: dict[Any, Any]) -> Any:
    return MappingProxyType(mapping)


def view_of(owner: arrays.Array, place: arrays.Place) -> arrays.Array:
    return arrays.view(owner.ravel("K"), place)


def new_cell() -> CellType:
    return CellType()


def fill_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        (cell.cell_contents,) = contents


def fill_function(function: FunctionType, state: Any) -> None:
    variables, members = state
    function.__globals__.update(variables)
    for name, value in members.items():
        setattr(function, name, value)
