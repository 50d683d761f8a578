"""Infos and ids as JSON that keeps their types. Unlike a pickle, it is safe to read from any source."""

import base64
import json
from typing import Any

import numpy as np

_PLAIN = (type(None), bool, int, float, str)


def dumps(encoded: Any) -> str:
    """The text of what `encode` gave."""
    return json.dumps(encoded, separators=(",", ":"))


def loads(text: str | bytes) -> Any:
    return json.loads(text, object_hook=_decode)


def encode(value: Any) -> Any:
    """A copy in JSON's own types, or else a TypeError. A dict stays a dict."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [encode(part) for part in value]
    if isinstance(value, dict):
        if all(type(key) is str and key != "$" for key in value):
            return {key: encode(part) for key, part in value.items()}
        return {"$": ["dict", [[encode(key), encode(part)] for key, part in value.items()]]}
    if kind in (tuple, set, frozenset):
        return {"$": [kind.__name__, [encode(part) for part in value]]}
    if kind is bytes:
        return {"$": ["bytes", base64.b64encode(value).decode()]}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind != "V":
        array = np.asarray(value)
        data = array.ravel().tolist() if array.dtype == object else array.tobytes()
        return {
            "$": ["array" if kind is np.ndarray else "scalar", array.dtype.str, array.shape, encode(data)]
        }
    raise TypeError(f"a {kind.__name__} cannot be stored")


def _decode(found: dict[str, Any]) -> Any:
    match found.get("$"):
        case None:
            return found
        case ["dict", pairs]:
            return dict(pairs)
        case ["tuple" | "set" | "frozenset" as kind, parts]:
            return {"tuple": tuple, "set": set, "frozenset": frozenset}[kind](parts)
        case ["bytes", text]:
            return base64.b64decode(text)
        case ["array", "|O", shape, parts]:
            return np.fromiter(parts, object, len(parts)).reshape(shape)
        case ["array" | "scalar" as kind, dtype, shape, data]:
            array = np.frombuffer(data, dtype).reshape(shape).copy()
            return array if kind == "array" else array[()]
    raise ValueError(f"unknown value {found}")
