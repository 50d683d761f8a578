"""Values in a form that depends on no version of Python, numpy or Gymnasium.

A payload is the length of a JSON text in 8 bytes, that text, and the bytes that it points into. None,
booleans, floats, strings and 64-bit integers stand for themselves; all else is `[tag, *parts]`.
Loading imports no module that a payload names. The docstring of `connect` lists what becomes of each type.
"""

import collections
import contextlib
import dataclasses
import enum
import json
import pathlib
import reprlib
import struct
import sys
import types
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import Space, spaces
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from shmvec.buffers.actions import as_array
from shmvec.envs.block import NoOptions
from shmvec.errors import ShmvecError
from shmvec.server import messages
from shmvec.server.spaces import build_space, describe_space

_LENGTH = struct.Struct("<Q")
_LITERALS = {type(None), bool, float, str}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered": collections.OrderedDict, "no_options": NoOptions}
#: Types that are their constructor's arguments: the type, and how to get those.
_RECIPES: dict[str, tuple[Any, Callable[[Any], tuple[Any, ...]]]] = {
    "complex": (complex, lambda value: (value.real, value.imag)),
    "bytearray": (bytearray, lambda value: (bytes(value),)),
    "range": (range, lambda value: (value.start, value.stop, value.step)),
    "slice": (slice, lambda value: (value.start, value.stop, value.step)),
    "deque": (collections.deque, lambda value: (list(value), value.maxlen)),
    "path": (pathlib.PosixPath, lambda value: (str(value),)),
    "graph": (spaces.GraphInstance, tuple),
}
_TAGS = {kind: tag for tag, kind in (_COLLECTIONS | _MAPPINGS).items()}
_TAGS |= {kind: tag for tag, (kind, _) in _RECIPES.items()}


@dataclasses.dataclass(frozen=True)
class Foreign:
    """Stands in for an object that cannot leave the server."""

    type_name: str
    text: str  #: Its repr.


class ServerCodec:
    """For a server and its workers. A value that cannot be encoded becomes a `Foreign`, so that one such
    entry in an info or in an env's metadata does not make the env unusable.
    """

    def dumps(self, value: Any) -> bytes:
        return _Writer(_approximate).payload(value)

    def loads(self, payload: bytes) -> Any:
        return _Reader(payload, exact=True).value()


class TrainerCodec:
    """For a trainer. An env must get exactly what was sent, so a value that cannot be encoded is an error."""

    def dumps(self, value: Any) -> bytes:
        return _Writer(_name_or_refuse).payload(value)

    def loads(self, payload: bytes) -> Any:
        return _Reader(payload, exact=False).value()


def _name_or_refuse(value: Any, _: "_Writer") -> Any:
    if isinstance(value, types.FunctionType) and (message := messages.message_for(value)):
        return ["message", message]
    raise TypeError(
        f"{reprlib.repr(value)}, a {type(value).__qualname__}, cannot be sent to a server's envs, "
        "since no code crosses; send numbers, strings, arrays, spaces and containers of those"
    )


def _approximate(value: Any, writer: "_Writer") -> Any:
    if isinstance(value, Mapping):
        return writer.encode(dict(value))
    if hasattr(type(value), "__array__") and not np.ma.isMaskedArray(value):  # It would lose its mask.
        with contextlib.suppress(Exception):
            return writer.encode(as_array(value))
    base: Any
    for base in (int, float, complex, bytes, bytearray, list, tuple, set, frozenset):
        if isinstance(value, base):
            return writer.encode(base(value))
    if isinstance(value, str):
        return str.__str__(value)
    is_env = all(callable(getattr(type(value), name, None)) for name in ("reset", "step"))
    return ["foreign", type(value).__qualname__, (_ENV if is_env else "") + _REPR.repr(value)]


_ENV = "the env "  # Begins the text of a `Foreign` that stands for one.
_REPR = reprlib.Repr()  # It survives a `__repr__` that raises.
_REPR.maxother = 1000


class _Writer:
    def __init__(self, otherwise: Callable[[Any, "_Writer"], Any]) -> None:
        self._otherwise = otherwise
        self._blobs: list[bytes] = []
        self._size = 0
        # A thousand envs share one space, whose bounds may be images. Holding it keeps its id unique.
        self._spaces: dict[int, tuple[int, Space[Any]]] = {}

    def payload(self, value: Any) -> bytes:
        try:
            text = json.dumps(self.encode(value), separators=(",", ":")).encode()
        except RecursionError:
            raise ValueError("a value that contains itself cannot be sent to or from a server") from None
        return b"".join([_LENGTH.pack(len(text)), text, *self._blobs])

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _LITERALS:
            return value
        if kind is int:
            return value if value.bit_length() < 64 else ["integer", hex(value)]
        if kind is bytes:
            self._blobs.append(value)
            self._size += len(value)
            return ["bytes", self._size - len(value), self._size]
        if (tag := _TAGS.get(kind)) is None:
            parts = self._take_apart(value)
            return self._otherwise(value, self) if parts is None else list(map(self.encode, parts))
        if tag in _MAPPINGS:
            return [tag, *[self.encode(part) for item in value.items() for part in item]]
        return [tag, *map(self.encode, _RECIPES[tag][1](value) if tag in _RECIPES else value)]

    def _take_apart(self, value: Any) -> tuple[Any, ...] | None:
        """A tag, and the arguments of the `_Reader` method of that name."""
        kind = type(value)
        if kind is np.ndarray or isinstance(value, np.generic):
            array = np.asarray(value)
            if array.dtype.hasobject:
                return "objects", array.shape, array.ravel().tolist()
            return "array" if kind is np.ndarray else "scalar", array.dtype, array.shape, array.tobytes()
        if isinstance(value, np.dtype):
            return "dtype", dtype_to_descr(value)
        if isinstance(value, Space):
            if id(value) in self._spaces:
                return "same_space", self._spaces[id(value)][0]
            number = len(self._spaces)
            self._spaces[id(value)] = number, value
            return "space", number, *describe_space(value)
        if kind is np.random.Generator:
            return "generator", value.bit_generator.state
        if isinstance(value, type):
            return "type", _name(value)
        if isinstance(value, enum.Enum):
            return "enum", _name(kind), value.value
        if isinstance(value, BaseException):
            args = value.__reduce__()[1] if isinstance(value, OSError) else value.args  # With the file name.
            return "exception", _name(kind), args, vars(value)
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return "named_tuple", _name(kind), value._fields, tuple(value)
        if kind is types.SimpleNamespace:
            return "namespace", vars(value)
        if dataclasses.is_dataclass(value) and kind is not Foreign:
            names = [field.name for field in dataclasses.fields(value)]
            return "dataclass", _name(kind), {name: getattr(value, name, None) for name in names}
        return None


class _Reader:
    def __init__(self, payload: bytes, *, exact: bool) -> None:
        """With `exact`, an instance of a class that this process lacks is an error, not a look-alike."""
        end = _LENGTH.size + _LENGTH.unpack_from(payload)[0]
        self._tree, self._blob = json.loads(payload[_LENGTH.size : end]), memoryview(payload)[end:]
        self._exact = exact
        self._spaces: dict[int, Space[Any]] = {}

    def value(self) -> Any:
        return self._decode(self._tree)

    def _decode(self, node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *parts = map(self._decode, node)
        if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](parts)
        if tag in _MAPPINGS:
            return _MAPPINGS[tag](zip(parts[::2], parts[1::2], strict=True))
        build = _RECIPES[tag][0] if tag in _RECIPES else getattr(self, f"read_{tag}", None)
        if build is None:
            raise ShmvecError(
                f"the other side sent a {tag!r}, which is new to this side; upgrade shmvec here"
            )
        return build(*parts)

    read_dtype = staticmethod(descr_to_dtype)
    read_message = staticmethod(messages.handler_of)

    def read_foreign(self, type_name: str, text: str) -> Foreign:
        if text.startswith(_ENV):
            advice = "ask for the attributes that you need"
            warnings.warn(
                f"a {type_name} cannot leave its server, so only its name came; {advice}", stacklevel=1
            )
        return Foreign(type_name, text)

    def read_integer(self, digits: str) -> int:
        return int(digits, 16)

    def read_bytes(self, start: int, stop: int) -> bytes:
        return self._blob[start:stop].tobytes()

    def read_array(self, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> Any:
        return np.frombuffer(data, dtype).reshape(shape).copy() if data else np.zeros(shape, dtype)

    def read_scalar(self, *parts: Any) -> Any:
        return self.read_array(*parts)[()]

    def read_objects(self, shape: tuple[int, ...], items: list[Any]) -> Any:
        return np.fromiter(items, object, len(items)).reshape(shape)

    def read_space(self, number: int, *description: Any) -> Space[Any]:
        self._spaces[number] = build_space(*description)
        return self._spaces[number]

    def read_same_space(self, number: int) -> Space[Any]:
        return self._spaces[number]

    def read_generator(self, state: dict[str, Any]) -> np.random.Generator:
        bits = getattr(np.random, state["bit_generator"])()
        bits.state = state
        return np.random.Generator(bits)

    def read_namespace(self, fields: dict[str, Any]) -> Any:
        return types.SimpleNamespace(**fields)

    def read_type(self, name: str) -> type:
        """A class that is not loaded has no instances, so a stand-in is as good for `isinstance`."""
        return _find(name) or type(_short(name), (), {"__new__": lambda *_, **__: _missing(name)})

    def read_enum(self, name: str, value: Any) -> Any:
        if isinstance(cls := _find(name), enum.EnumType):
            with contextlib.suppress(ValueError):
                return cls(value)
        return _missing(name) if self._exact else value

    def read_exception(self, name: str, args: tuple[Any, ...], state: dict[str, Any]) -> BaseException:
        error: BaseException = ShmvecError(f"{_short(name)}: {', '.join(map(str, args))}")
        if (cls := _find(name)) and issubclass(cls, BaseException):
            with contextlib.suppress(Exception):  # Its constructor may take other arguments than it stores.
                error = cls(*args)
                if not isinstance(error, OSError):
                    error.args = args  # Or one that builds its message would have built it twice.
        vars(error).update(state)
        return error

    def read_named_tuple(self, name: str, fields: tuple[str, ...], values: tuple[Any, ...]) -> Any:
        cls: Any = _find(name)
        if getattr(cls, "_fields", None) != fields:
            cls = _missing(name) if self._exact else collections.namedtuple(_short(name), fields, rename=True)
        return cls._make(values)

    def read_dataclass(self, name: str, fields: dict[str, Any]) -> Any:
        cls: Any = _find(name)
        if not dataclasses.is_dataclass(cls) or {f.name for f in dataclasses.fields(cls)} != fields.keys():
            return _missing(name) if self._exact else self.read_namespace(fields)
        instance = object.__new__(cls)  # type: ignore[arg-type]
        for field, value in fields.items():
            object.__setattr__(instance, field, value)
        return instance


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _short(name: str) -> str:
    return name.replace(":", ".").rpartition(".")[2]


def _find(name: str) -> type | None:
    """The class, if its module is loaded here. Each side's `__main__` is another script."""
    module, _, qualname = name.partition(":")
    found: Any = None if module == "__main__" else sys.modules.get(module)
    for part in qualname.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) else None


def _missing(name: str) -> NoReturn:
    raise TypeError(
        f"the class {name} is not loaded on this side of the server's socket, or is different here; "
        "import it on both sides, or send plain values"
    )
