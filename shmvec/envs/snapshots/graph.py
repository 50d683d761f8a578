"""Pickles what the layers of a stack hold, with references to the objects that stay in place."""

import importlib
import io
import pickle
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from shmvec.envs.accelerate.methods import is_fast
from shmvec.envs.snapshots import arrays, kinds, mujoco, paths
from shmvec.envs.snapshots.definitions import Definitions, SavedCode, name_of

_SIMULATORS: dict[str, Any] = {"mujoco:MjModel": mujoco.Model, "mujoco:MjData": mujoco.Data}


class Graph(NamedTuple):
    body: bytes
    parts: list[Any]
    runs: list[bytes]
    views: list[arrays.View]


class _Ask(str):
    """Stands in the pickle for the `Reader`'s method of this name."""

    def __call__(self) -> None:
        """Pickle takes only what can be called."""


class Writer(pickle.Pickler):
    def __init__(self, layers: Sequence[Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self._layers, self._depths = layers, {id(layer): depth for depth, layer in enumerate(layers)}
        self._parts: list[tuple[Any, str | None]] = []
        self._arrays: list[arrays.Array] = []
        self._last: Any = None

    def write(self, value: Any) -> Graph:
        try:
            self.dump(value)
        except Exception as error:
            path = paths.find(self._layers, [self._last]).get(id(self._last), (0,))
            raise kinds.CannotSave(
                f"{paths.describe(self._layers, path)} is a {type(self._last).__name__}, which cannot be "
                f"saved ({error}); give {type(self._layers[path[0]]).__name__} the methods state_dict() and "
                "load_state_dict(state)"
            ) from error
        found = paths.find(self._layers, [part for part, _ in self._parts])
        parts = [
            (found.get(id(part)), kind, kind and _SIMULATORS[kind].save(part)) for part, kind in self._parts
        ]
        runs, views = list[bytes](), dict[int, arrays.View]()
        for start, stop, members in arrays.overlapping(self._arrays):
            views |= {id(array): arrays.view_in(len(runs), start, array) for array in members}
            runs.append(arrays.read(start, stop))
        return Graph(self._file.getvalue(), parts, runs, [views[id(array)] for array in self._arrays])

    def persistent_id(self, value: Any) -> Any:
        return str(value) if type(value) is _Ask else None

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if id(value) in self._depths:
            return _Ask("layer"), (self._depths[id(value)],)
        if issubclass(kind, type):
            by_name = value.__module__ == "builtins" or paths.is_importable(value)
            return NotImplemented if by_name else (_Ask("cls"), (name_of(value),))
        if kind is FunctionType:
            return NotImplemented if paths.is_importable(value) else self._function(value)
        self._last = value
        if kind is np.ndarray and value.size and not value.dtype.hasobject:
            self._arrays.append(value)
            return _Ask("array"), (len(self._arrays) - 1,)
        if kind is CellType:
            return _new_cell, (), paths.contents_of(value), None, None, _fill_cell
        if kind is MethodType:
            return _bind, (value.__func__, value.__self__)
        if is_fast(value):
            return _bind, (getattr(type(value.args[0]), value.__name__), value.args[0])
        if issubclass(kind, ModuleType):
            return importlib.import_module, (value.__name__,)
        simulator = next(iter(_SIMULATORS.keys() & kinds.names_of(kind)), None)
        if simulator or kinds.is_equipment(value):
            self._parts.append((value, simulator))
            return _Ask("part"), (len(self._parts) - 1,)
        if kinds.lies_elsewhere(kind):
            raise TypeError("it lies outside Python")
        if kinds.is_saved_by_attributes(kind):
            return _new, (kind,), kinds.attributes(value), None, None, kinds.set_attributes
        return NotImplemented

    def _function(self, function: FunctionType) -> Any:
        code, names = SavedCode.of(function), function.__globals__
        own = {} if paths.has_module_globals(function) else {name: names[name] for name in code.needs}
        members = {name: getattr(function, name) for name in ("__defaults__", "__kwdefaults__", "__dict__")}
        return _Ask("function"), (code, function.__closure__), (own, members), None, None, _fill_function


class Reader(pickle.Unpickler):
    def __init__(self, layers: Sequence[Any], graph: Graph) -> None:
        super().__init__(io.BytesIO(graph.body))
        self.restores: list[Callable[[], None]] = []
        self._layers, self._graph, self._definitions = layers, graph, Definitions(layers)
        self._runs = [np.frombuffer(run, np.uint8).copy() for run in graph.runs]

    def persistent_load(self, name: str) -> Any:
        return getattr(self, f"_{name}")

    def _layer(self, depth: int) -> Any:
        return self._layers[depth]

    def _cls(self, name: str) -> type:
        return self._definitions.find_class(name)

    def _array(self, index: int) -> Any:
        view = self._graph.views[index]
        return view.of(self._runs[view.run])

    def _part(self, index: int) -> Any:
        path, kind, saved = self._graph.parts[index]
        live = paths.follow(self._layers, path)
        if kind is None:
            return None if live is paths.MISSING else live
        part, restore = _SIMULATORS[kind].prepare(live if kind in kinds.names_of(type(live)) else None, saved)
        self.restores += [restore] if restore else []
        return part

    def _function(self, saved: SavedCode, cells: Any) -> FunctionType:
        code, names = self._definitions.find_code(saved)
        function = FunctionType(code, names or vars(importlib.import_module(saved.module)), None, None, cells)
        if not paths.has_module_globals(function):
            function = FunctionType(code, dict(function.__globals__), None, None, cells)
        return function


def _new(cls: type) -> Any:
    return object.__new__(cls)


def _bind(function: Any, owner: Any) -> Any:
    return MethodType(function, owner)


def _new_cell() -> CellType:
    return CellType()


def _fill_cell(cell: CellType, contents: tuple[Any, ...]) -> None:
    if contents:
        (cell.cell_contents,) = contents


def _fill_function(function: FunctionType, state: Any) -> None:
    own, members = state
    if not paths.has_module_globals(function):
        function.__globals__.update(own)
    for name, value in members.items():
        setattr(function, name, value)
