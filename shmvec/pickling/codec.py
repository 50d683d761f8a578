"""How objects become message payloads."""

import io
import marshal
import pickle
import pkgutil
import sys
import types
from typing import Any, Protocol

import cloudpickle

from shmvec.pickling import live_envs, script
from shmvec.pickling.sharing import Enclosures, copy_unless_shared, enclosed_in

# The script's functions refer to these objects of absl and gin. A worker has its own, with the same settings.
_SINGLETONS = {
    "absl.flags": ("FLAGS",),
    "gin.config": ("REQUIRED", "_REGISTRY", "_OPERATIVE_CONFIG_LOCK"),
}


class Codec(Protocol):
    def dumps(self, value: Any) -> Any: ...
    def loads(self, payload: Any) -> Any: ...


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    #: Whether the user's process is the one that unpickles.
    is_for_user = False

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._carrier = live_envs.Carrier()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle drops the file name, which tracebacks need.
            return marshal.loads, (marshal.dumps(value),)
        reduced = self._carrier.reduce(value, warn_on_arrival=self.is_for_user)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class RequestPickler(_Pickler):
    """Writes what `WorkerCodec.loads` reads."""

    #: Whether a class of the script replaces all that the worker's has, and not only what has changed.
    overwrites_classes = False

    def __init__(self, file: io.BytesIO, enclosures: Enclosures | None = None) -> None:
        """Without `enclosures`, nothing is shared with the worker."""
        super().__init__(file)
        self.code: list[Any] = []  #: The functions, classes and modules that it has met.
        self._enclosures = enclosures
        self.globals_ref[id(vars(sys.modules["__main__"]))] = script.ScriptGlobals()
        self._singletons = {
            id(getattr(module, name)): f"{home}:{name}"
            for home, names in _SINGLETONS.items()
            if (module := sys.modules.get(home))
            for name in names
            if hasattr(module, name)
        }

    def reducer_override(self, value: Any) -> Any:
        if issubclass(type(value), type | types.FunctionType | types.ModuleType):
            self.code.append(value)
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented and len(reduced) > 2:
                return script.reduce_class(value, reduced, self.overwrites_classes)
            return reduced
        if id(value) in self._singletons:
            return pkgutil.resolve_name, (self._singletons[id(value)],)
        reduced = NotImplemented if self._enclosures is None else self._enclosures.reduce(value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


class ParentCodec:
    """The parent's side of a pickled conversation."""

    def __init__(self, *, shares: bool = True) -> None:
        """`shares` is false for a worker that may be on another machine."""
        self._shares = shares

    def dumps(self, value: Any) -> bytes:
        file, enclosures = io.BytesIO(), Enclosures()
        RequestPickler(file, enclosures if self._shares else None).dump(value)
        return enclosures.seal(file.getvalue())

    def loads(self, payload: bytes) -> Any:
        return pickle.loads(payload)


class _ReplyPickler(_Pickler):
    is_for_user = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if token := script.token_if_received(value):
                return script.sent_class, (token,)
            main = sys.modules["__main__"]
            if value.__module__ == main.__name__ and vars(main).get(value.__qualname__) is value:
                return NotImplemented  # This worker has run the script itself, so the name will do.
        return super().reducer_override(value)


class WorkerCodec:
    """The worker's side of a pickled conversation."""

    def dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        _ReplyPickler(file).dump(value)
        return file.getvalue()

    def loads(self, payload: bytes) -> Any:
        with script.loading(), enclosed_in(payload):
            return pickle.loads(payload)


class CopyCodec:
    """For a worker in the caller's own process: the two sides share no more than if it were not."""

    def __init__(self, *, for_requests: bool = False) -> None:
        self.dumps = copy_unless_shared if for_requests else live_envs.deepcopy

    def loads(self, payload: Any) -> Any:
        return payload
