"""How shmvec's own kernels are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def cached_kernel(function: Function) -> Function:
    """Compile on the first call, and keep the code on disk if there is anywhere to write it."""
    try:
        kernel = numba.njit(function, cache=True, nogil=True)
    except RuntimeError:  # A read-only install, and no home directory.
        kernel = numba.njit(function, nogil=True)
    return cast(Function, kernel)
