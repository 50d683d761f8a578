"""Copies of an env's infos, which it may reuse."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from shmvec.errors import MismatchError
from shmvec.pickling.codec import WorkerCodec

_SCALARS = frozenset([bool, int, float, str, type(None), np.bool_, np.int64, np.float32, np.float64])


def own_info(info: Any) -> dict[Any, Any]:
    if info is not None and not isinstance(info, Mapping):
        raise MismatchError(f"the info must be a dict, but is a {type(info).__name__}")
    return copy.deepcopy(dict(info)) if info else {}


def sendable_info(info: Any) -> dict[Any, Any]:
    """As `own_info`, for a caller that has not asked for it: what cannot reach it costs only a warning."""
    if not isinstance(info, Mapping):
        if info is not None:
            _warn_left_out(f"the last info, which is a {type(info).__name__} and not a dict")
        return {}
    kept = {}
    for key, value in info.items():
        try:
            kept[key] = _sendable(value)
        except Exception as error:
            _warn_left_out(f"{key!r}, which cannot be pickled ({type(error).__name__})")
    return kept


def _sendable(value: Any) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    WorkerCodec().dumps(value)
    return copy.deepcopy(value)


def _warn_left_out(what: str) -> None:
    warnings.warn(f"Episode.info leaves out {what}", RuntimeWarning, stacklevel=1)
