"""How objects become message payloads."""

import copy
import io
import pickle
import sys
import uuid
import weakref
from typing import Any, Protocol

import cloudpickle


class Codec(Protocol):
    def dumps(self, value: Any) -> Any: ...
    def loads(self, payload: Any) -> Any: ...


# A class from the user's script travels to a worker by value. Were it to come back by value too,
# cloudpickle would overwrite the methods of the original. So it goes out with a token, and only
# the token comes back.
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def _class_of(token: str) -> type:
    return _classes[token]


class RequestPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.by_value: dict[str, type] = {}

    def dump_request(self, value: Any) -> None:
        """Write what `WorkerCodec.loads` reads."""
        self.dump(value)
        self.dump(dict(self.by_value))  # The memo makes these mere references.

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            token = _tokens.setdefault(value, uuid.uuid4().hex)
            self.by_value[token] = _classes[token] = value
        return reduced


class ParentCodec:
    """The parent's side of a pickled conversation."""

    def dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        RequestPickler(file).dump_request(value)
        return file.getvalue()

    def loads(self, payload: bytes) -> Any:
        return pickle.loads(payload)


_borrowed: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class _ReplyPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type):
            if value in _borrowed:
                return _class_of, (_borrowed[value],)
            main = sys.modules["__main__"]
            if value.__module__ == main.__name__ and getattr(main, value.__qualname__, None) is value:
                return NotImplemented  # This worker forked from the script or ran it, so the name will do.
        return super().reducer_override(value)


class WorkerCodec:
    """The worker's side of a pickled conversation."""

    def dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        _ReplyPickler(file).dump(value)
        return file.getvalue()

    def loads(self, payload: bytes) -> Any:
        unpickler = pickle.Unpickler(io.BytesIO(payload))
        value = unpickler.load()
        _borrowed.update({cls: token for token, cls in unpickler.load().items()})
        return value


class CopyCodec:
    """For a worker in the caller's own process: the two sides share nothing, as if it were not."""

    def dumps(self, value: Any) -> Any:
        return copy.deepcopy(value)

    def loads(self, payload: Any) -> Any:
        return payload
