"""Short summaries of values, to tell whether two processes hold the same one."""

import argparse
import dataclasses
import enum
import functools
import hashlib
import itertools
import numbers
import os
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from shmvec.ownership import is_library

_PLAIN = type(None), numbers.Number, np.generic, str, bytes, range, enum.Enum, os.PathLike
_MOST_PARTS, _MOST_NUMBERS, _DEEPEST = 2000, 1 << 16, 8


def summarize(value: Any, *, code: bool = True) -> bytes:
    """A digest of plain data, arrays, records and code. Of a very large value it covers the size and a
    sample, and of any other object only the class. Without `code`, a function counts by its name."""
    digest = hashlib.blake2b(digest_size=8)
    try:
        for part in itertools.islice(_parts(value, _DEEPEST, code), _MOST_PARTS):
            digest.update(part if isinstance(part, bytes) else repr(part).encode(errors="replace"))
    except Exception:  # Looking into it ran code of the user's, which raised.
        pass
    return digest.digest()


def is_record(kind: type) -> bool:
    """Whether instances are the user's data in attributes, as opposed to a library's machinery."""
    namespace = issubclass(kind, argparse.Namespace | types.SimpleNamespace)
    return namespace or dataclasses.is_dataclass(kind) or not is_library(kind.__module__)


def _parts(value: Any, depth: int, code: bool) -> Iterator[Any]:
    kind = type(value)
    yield kind.__qualname__
    inner: Any = ()
    if issubclass(kind, _PLAIN):
        yield value
    elif issubclass(kind, np.ndarray):
        yield value.shape, value.dtype
        if not value.dtype.hasobject:
            yield value.flat[:: value.size // _MOST_NUMBERS + 1].tobytes()
    elif issubclass(kind, type | types.ModuleType):
        yield value.__name__
    elif kind is types.CodeType:
        yield value.co_code, value.co_names
        inner = value.co_consts
    elif kind is types.FunctionType:
        yield value.__qualname__
        inner = (value.__code__, value.__defaults__) if code else ()
    elif kind is functools.partial:
        inner = value.func, value.args, value.keywords
    elif kind in (staticmethod, classmethod, property):
        inner = [value.fget if kind is property else value.__func__]
    elif issubclass(kind, set | frozenset):  # Their order differs between processes.
        yield len(value), sorted(map(summarize, value)) if len(value) < _MOST_PARTS else None
    elif issubclass(kind, list | tuple | deque):
        yield len(value)
        inner = value
    elif hasattr(kind, "items") and hasattr(kind, "keys"):  # Many config classes are no `Mapping`.
        yield len(value)
        items = value.items()  # One that was built from a set has another order in each process.
        inner = sorted(items, key=lambda item: summarize(item[0])) if len(value) < _MOST_PARTS else ()
    elif is_record(kind):
        inner = [object.__getstate__(value)]
    for each in inner if depth else ():
        yield from _parts(each, depth - 1, code)
