"""How shmvec's own kernels are compiled, and kept on disk."""

# mypy: allow-untyped-calls

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import caching, serialize

Function = TypeVar("Function", bound=Callable[..., Any])


def cached_kernel(function: Function) -> Function:
    """Compile on the first call, and keep the code on disk if there is anywhere to write it."""
    kernel: Any = numba.njit(function, nogil=True)
    if kernel is not function:  # Under NUMBA_DISABLE_JIT it is.
        with contextlib.suppress(RuntimeError):  # A read-only install, and no home directory.
            kernel._cache = _Cache(function)
    return cast(Function, kernel)


class _Cache(caching.FunctionCache):
    """numba's cache, but neither a damaged file nor a full disk is an error: they cost a compilation."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        name, stamp = f"{self._impl.filename_base}.checked", self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, name, stamp)

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


class _CheckedFiles(caching.IndexDataCacheFile):
    """Entries with a checksum, since damaged machine code would load and run.

    Each also holds its key: two processes that save at once can give one file name to different signatures.
    """

    def save(self, key: Any, data: Any) -> None:
        entry = serialize.dumps((key, data))
        super().save(key, (hashlib.sha256(entry).digest(), entry))

    def load(self, key: Any) -> Any:
        with contextlib.suppress(Exception):  # A damaged pickle can raise anything.
            checksum, entry = super().load(key)
            if checksum == hashlib.sha256(entry).digest():
                own_key, data = pickle.loads(entry)
                return data if own_key == key else None
        return None

    def _load_index(self) -> Any:
        with contextlib.suppress(Exception):
            index = super()._load_index()
            if all(name.startswith(self._index_name.removesuffix("nbi")) for name in index.values()):
                return index
        return {}
