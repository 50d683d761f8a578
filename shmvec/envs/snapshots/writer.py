"""Pickles what the layers of a stack hold, with references to the objects that stay in place."""

import enum
import functools
import gc
import importlib
import io
import operator
import pickle
import sys
import weakref
import zlib
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from shmvec.envs.accelerate.methods import is_fast
from shmvec.envs.snapshots import (
    arrays,
    definitions,
    iterators,
    kinds,
    mujoco,
    parts,
    paths,
    rebuild,
    sets,
    tensors,
)
from shmvec.envs.snapshots.definitions import SavedCode, name_of
from shmvec.envs.snapshots.reader import Graph, SavedPart, kind_of
from shmvec.pickling.arrays import is_plain_tensor

_FUNCTION_MEMBERS = "__name__", "__qualname__", "__module__", "__defaults__", "__kwdefaults__", "__dict__"
_SHARED_DICT = "the env holds its __dict__ too"


class _Ask(str):
    """Stands in the pickle for the `Reader`'s method of this name."""

    def __call__(self) -> None:
        """Pickle takes only what can be called."""


class _Reduced(NamedTuple):
    """Stands in for a set or a dict, for which pickle does not call `reducer_override`."""

    original: Any
    reduced: tuple[Any, ...]


class Writer(pickle.Pickler):
    """For one call of `write`."""

    def __init__(self, layers: Sequence[Any], generators: Sequence[Any], refilled: Sequence[Any]) -> None:
        """`generators` are restored in place, for layers that may hold them where this cannot see. So is the
        `__dict__` of each layer in `refilled`."""
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self._layers, self._generators = layers, set(map(id, generators))
        self._classes = list(dict.fromkeys(cls for layer in layers for cls in type(layer).__mro__))
        self._cells = definitions.captured_state(layers)
        self._known: dict[int, Any] = {
            **{
                id(each): (rebuild.global_generator, (index,))
                for index, each in enumerate(rebuild.global_generators())
            },
            **{id(cell): (_Ask("cell"), key) for key, cell in self._cells.items()},
            **{id(layer): (_Ask("layer"), (depth,)) for depth, layer in enumerate(layers)},
        }
        self._parts: list[tuple[Any, parts.Part, Any]] = []
        self._arrays: list[arrays.Array] = []
        self._pickled_arrays: list[arrays.Array] = []  # Those that numpy pickles, which makes copies.
        self._stand_ins = {id(vars(each)): _Reduced(vars(each), (vars, (each,))) for each in refilled}
        self._scopes: dict[int, int] = {}
        self._names: dict[str, type] = {}
        self._trail: list[Any] = []  # The objects met so far, to name the one that fails.

    def write(self, value: Any) -> Graph:
        try:
            self.dump((value, {key: paths.contents_of(cell) for key, cell in self._cells.items()}))
            runs = self._runs()
        except Exception as error:
            raise self._refusal(error) from error
        found = paths.find(self._layers, [value for value, _, _ in self._parts])
        return Graph(
            zlib.compress(pickle.dumps((self._file.getvalue(), runs), 5), 1),
            [SavedPart(found.get(id(x)), kind_of(x), part, saved) for x, part, saved in self._parts],
        )

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is _Ask:
            return str(value)
        if kind is dict:
            return self._stand_ins.get(id(value))
        if kind is not set and kind is not frozenset:
            return None
        if id(value) not in self._stand_ins:
            state = list(value), sets.layout_of(value)
            reduced = (set, (), state, None, None, sets.fill) if kind is set else (sets.frozen, state)
            self._stand_ins[id(value)] = _Reduced(value, reduced)
        return self._stand_ins[id(value)]

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if id(value) in self._known:
            return self._known[id(value)]
        if issubclass(kind, type):
            return self._class(value)
        if kind is FunctionType:
            return NotImplemented if paths.is_importable(value) else self._function(value)
        if kind is _Reduced:
            return value.reduced
        self._trail.append(value)
        if kinds.is_equipment(value):
            return self._part(value, parts.Equipment)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if id(value) in self._generators:
            return self._part(value, parts.Generator)
        if part := parts.simulator_for(kind):
            return self._part(value, part)
        if objection := kinds.objection_to(kind):
            raise TypeError(objection)
        if kind is object or kinds.is_saved_by_attributes(kind):
            return self._instance(value)
        return self._native(value)

    def _class(self, cls: type) -> Any:
        if cls.__module__ == "builtins" or paths.is_importable(cls):
            return NotImplemented
        for depth, layer in enumerate(self._layers):
            if cls in type(layer).__mro__:
                return _Ask("base"), (depth, type(layer).__mro__.index(cls))
        if self._names.setdefault(name_of(cls), cls) is not cls:
            raise TypeError(f"two of the env's classes have the name {name_of(cls)}")
        return _Ask("class"), (name_of(cls),)

    def _function(self, function: FunctionType) -> Any:
        """Its captured variables are state. So are the script's globals that it uses, since a worker gives
        each factory its own; but not those that it shares with the methods of a layer."""
        code = SavedCode.of(function)
        is_in_method = any(code.name.startswith(f"{cls.__qualname__}.") for cls in self._classes)
        scope, variables = None, {}
        if not (is_in_method or paths.has_importable_globals(function)):
            scope = self._scopes.setdefault(id(function.__globals__), len(self._scopes))
            variables = paths.globals_used(function)
        members = {name: getattr(function, name) for name in _FUNCTION_MEMBERS}
        state = variables, members
        return _Ask("function"), (code, scope, function.__closure__), state, None, None, rebuild.fill_function

    def _instance(self, value: Any) -> Any:
        state = kinds.attributes(value)
        if _is_flat(state) and (place := self._constants.get(id(value)) or _place_in_class(value)):
            return rebuild.constant, (*place, type(value), state)
        make: tuple[Any, ...] = rebuild.new, (type(value),)
        if _has_own_hash(type(value)) and not _is_value(value):
            # In a cycle it becomes a key before it has its attributes, so it starts with those it may hash.
            make = rebuild.new, (type(value), {name: x for name, x in state.items() if _is_value(x)})
        if not self._shares_dict(value):
            return *make, state, None, None, kinds.set_attributes
        if vars(value).keys() != state.keys():
            raise TypeError(_SHARED_DICT)
        return *make, vars(value), None, None, rebuild.share_dict

    def _shares_dict(self, value: Any) -> bool:
        """Whether the env holds its `__dict__` too, as after `self.settings = vars(args)`."""
        # The count of references spares most envs the search. Two are the object's and the argument's.
        return (
            bool(type(value).__dictoffset__)
            and sys.getrefcount(vars(value)) > 2
            and self._reaches(vars(value))
        )

    @functools.cached_property
    def _constants(self) -> dict[int, tuple[type, str]]:
        """Where the layers' code may know an object by name, and so compare it with `is`."""
        return {
            id(x): (cls, name) for cls in self._classes for name, x in definitions.variables_of(cls).items()
        }

    def _native(self, value: Any) -> Any:
        kind = type(value)
        if kind is CellType:
            return rebuild.new_cell, (), paths.contents_of(value), None, None, rebuild.fill_cell
        if kind is MethodType:
            return _reduce_method(value.__func__, value.__self__)
        if is_fast(value):
            return _reduce_method(getattr(type(value.args[0]), value.__name__), value.args[0])
        if issubclass(kind, ModuleType):
            if value.__name__ in kinds.SIMULATING_MODULES:
                raise TypeError("its state lies outside Python")
            return importlib.import_module, (value.__name__,)
        if kind is MappingProxyType:
            return rebuild.read_only, (*gc.get_referents(value),)  # The mapping that it shows.
        if kind is weakref.ref and self._reaches(value()):
            return weakref.ref, (value(),)
        if kind is np.void and value.base is not None:  # A record of an array, which can be written through.
            return operator.getitem, (np.asarray(value), ())
        if "torch:Tensor" in kinds.names_of(kind):
            return tensors.reduce(value, self._reaches)
        if iterators.is_over_dict(kind):
            return iterators.reduce(value, self._reaches)
        if kinds.package_of(kind) == "mujoco":
            return mujoco.reduce_view(value, self._mujoco) or NotImplemented
        if issubclass(kind, dict) and kind.__dictoffset__ and vars(value) is value:  # An attribute dict.
            if issubclass(kind, OrderedDict | defaultdict):
                raise TypeError("it is its own __dict__, and more than a plain dict")
            return dict.__new__, (kind,), dict(value), None, None, rebuild.fill_attribute_dict
        if self._shares_dict(value):
            if kind is not SimpleNamespace:
                raise TypeError(_SHARED_DICT)
            return kind, (), vars(value), None, None, rebuild.share_dict
        if issubclass(kind, set) and kind.__reduce__ is set.__reduce__:
            state = kinds.attributes(value), ([*set.__iter__(value)], sets.layout_of(value))
            return set.__new__, (kind,), state, None, None, rebuild.fill_set
        if kinds.loses_attributes(value):
            raise TypeError("its base class pickles without the attributes of a subclass")
        return NotImplemented

    def _array(self, array: arrays.Array) -> Any:
        if not array.size:
            return NotImplemented
        if type(array) not in (np.ndarray, np.memmap) or array.dtype.hasobject:
            self._pickled_arrays.append(array)
            return self._native(array)
        owner = arrays.owner_of(array)
        if parts.Dataset.matches(owner) and self._reaches(owner):
            if array is owner:
                return self._part(array, parts.Dataset)
            return rebuild.view_of, (owner, arrays.place_of(array, owner.ctypes.data))
        if owner.base is not None:
            if reduced := mujoco.reduce_view(array, self._mujoco):
                return reduced
            buffer = getattr(owner.base, "obj", owner.base)  # That of a memoryview.
            if array.flags.writeable and not is_plain_tensor(buffer) and self._reaches(buffer):
                raise TypeError(f"it is a view of a {type(buffer).__name__} that the env holds too")
        self._arrays.append(array)
        return _Ask("array"), (len(self._arrays) - 1,)

    def _runs(self) -> list[tuple[bytes, dict[int, arrays.Place]]]:
        every, count, runs = self._arrays + self._pickled_arrays, len(self._arrays), []
        for run in arrays.runs_of(every):
            if max(run.members) >= count and sum(self._reaches(every[i]) for i in run.members) > 1:
                self._trail.append(every[max(run.members)])
                raise TypeError("it shares memory with another array, and numpy would pickle a copy")
            if places := {i: arrays.place_of(every[i], run.start) for i in run.members if i < count}:
                runs.append((run.read(), places))
        return runs

    def _part(self, value: Any, part: parts.Part) -> Any:
        self._parts.append((value, part, part.save(value)))
        return _Ask("part"), (len(self._parts) - 1,)

    @functools.cached_property
    def _reachable(self) -> dict[int, tuple[paths.Path, Any]]:
        return {id(value): (path, value) for path, value in paths.walk(self._layers)}

    def _reaches(self, value: Any) -> bool:
        return id(value) in self._reachable

    @functools.cached_property
    def _mujoco(self) -> list[Any]:
        held = [value for _, value in self._reachable.values()]
        return [each for each in held if parts.simulator_for(type(each)) in (mujoco.Model, mujoco.Data)]

    def _refusal(self, error: Exception) -> kinds.CannotSave:
        met = [self._reachable[id(each)] for each in self._trail if self._reaches(each)]
        path, value = met[-1] if met else ((0,), self._layers[0])
        return refusal(self._layers, path, f"is a {type(value).__name__}, which cannot be saved: {error}")


def refusal(layers: Sequence[Any], path: paths.Path, fault: str) -> kinds.CannotSave:
    return kinds.CannotSave(
        f"{paths.describe(layers, path)} {fault}. Give {type(layers[path[0]]).__name__}, or a subclass, "
        "the methods state_dict() and load_state_dict(state), to save and restore its state as plain data"
    )


def _is_flat(state: dict[str, Any]) -> bool:
    return all(
        type(x) in paths.ATOMS or (type(x) is tuple and {*map(type, x)} <= paths.ATOMS)
        for x in state.values()
    )


def _has_own_hash(cls: Any) -> bool:
    return cls.__hash__ not in (None, object.__hash__)


def _is_value(value: Any, depth: int = 3) -> bool:
    """Whether it is plain data, or a small record of that. So it is in no cycle."""
    kind = type(value)
    if kind in paths.ATOMS or issubclass(kind, np.number | enum.Enum):
        return True
    if kind is np.ndarray:
        return not value.dtype.hasobject
    if kinds.is_saved_by_attributes(kind):
        value = kinds.attributes(value).values()
    elif not issubclass(kind, tuple | list | frozenset):
        return False
    return depth > 0 and all(_is_value(each, depth - 1) for each in value)


def _place_in_class(value: Any) -> tuple[type, str] | None:
    """For a constant such as `Phase.IDLE = Phase("idle")`."""
    return next(((type(value), name) for name, each in vars(type(value)).items() if each is value), None)


def _reduce_method(function: Any, owner: Any) -> Any:
    """Pickle would look it up on the instance, which may have been patched with a function that calls it."""
    name = getattr(function, "__name__", "")
    for cls in type(owner).__mro__:
        if vars(cls).get(name) is function:
            return rebuild.method, (cls, name, owner)
    return rebuild.bind, (function, owner)
