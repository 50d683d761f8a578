"""Unpickles what `writer.py` wrote, with the objects of a live stack in place of its references."""

import builtins
import functools
import importlib
import io
import pickle
import zlib
from collections.abc import Callable, Sequence
from types import CellType, FunctionType
from typing import Any, NamedTuple

import numpy as np

from shmvec.envs.snapshots import arrays, definitions, parts, paths, rebuild
from shmvec.envs.snapshots.definitions import SavedCode, name_of
from shmvec.errors import UsageError


class Graph(NamedTuple):
    body: bytes  #: Compressed: the pickle, and the contents of its arrays.
    parts: list["SavedPart"]


class SavedPart(NamedTuple):
    path: paths.Path | None
    cls: str
    part: parts.Part
    saved: Any


class Reader(pickle.Unpickler):
    """For one call of `read`, which changes nothing in the layers."""

    def __init__(self, layers: Sequence[Any], graph: Graph) -> None:
        body, runs = pickle.loads(zlib.decompress(graph.body))
        super().__init__(io.BytesIO(body))
        self._layers, self._parts = layers, graph.parts
        self._definitions, self._cells = definitions.Definitions(layers), definitions.captured_state(layers)
        self._arrays: dict[int, arrays.Array] = {}
        for contents, places in runs:
            self._arrays.update(zip(places, arrays.restore(contents, [*places.values()]), strict=True))
        self._scopes: dict[int, dict[str, Any]] = {}
        self._restores: list[Callable[[], None]] = []

    def read(self) -> tuple[Any, list[Callable[[], None]]]:
        """The value that was written, and the calls that restore the objects which stay in place."""
        value, cells = self.load()
        fills = [
            functools.partial(rebuild.fill_cell, self._cell(*key), contents)
            for key, contents in cells.items()
        ]
        return value, self._restores + fills

    def persistent_load(self, saved: Any) -> Any:
        return getattr(self, f"_{saved}") if type(saved) is str else saved

    def _layer(self, depth: int) -> Any:
        return self._layers[depth]

    def _base(self, depth: int, index: int) -> type:
        return type(self._layers[depth]).__mro__[index]

    def _class(self, name: str) -> type:
        return self._definitions.find_class(name)

    def _cell(self, cls: str, name: str) -> CellType:
        return self._cells.setdefault((cls, name), CellType())

    def _array(self, index: int) -> arrays.Array:
        return self._arrays[index]

    def _part(self, index: int) -> Any:
        path, cls, part, saved = self._parts[index]
        live = paths.follow(self._layers, path)
        if live is None and part is parts.Equipment:  # The env has yet to create it.
            return None
        try:
            value, restore = part.prepare(live if kind_of(live) == cls else None, saved)
        except UsageError as error:
            raise UsageError(f"{paths.describe(self._layers, path or (0,))}: {error}") from None
        self._restores += [restore] if restore else []
        return value

    def _function(self, saved: SavedCode, scope: int | None, cells: Any) -> FunctionType:
        code, names = self._definitions.find_code(saved)
        if scope is not None:
            own = self._scopes.setdefault(scope, {"__name__": saved.module, "__builtins__": builtins})
            if names is not None:  # For those that an edit has added.
                own |= paths.globals_used(FunctionType(code, names, closure=cells)) | own
            names = own
        return FunctionType(code, names or self._globals_of(saved), closure=cells)

    def _globals_of(self, saved: SavedCode) -> dict[str, Any]:
        """For code that the env no longer has."""
        for cls in (cls for layer in self._layers for cls in type(layer).__mro__):
            if saved.name.startswith(f"{cls.__qualname__}."):
                for method in definitions.methods_of(cls):
                    return method.__globals__
        return vars(importlib.import_module(saved.module))


def kind_of(value: Any) -> str:
    return "ndarray" if isinstance(value, np.ndarray) else name_of(type(value))
