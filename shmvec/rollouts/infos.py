"""The infos that a rollout keeps for every step, as arrays [T, N, ...]."""

import warnings
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.rollouts.arrays import Cell, Path, StepArrays, name_of

#: The dtype and the shape of a row, for each array that earlier rollouts had.
Forms = dict[Path, tuple[np.dtype[Any], tuple[int, ...]]]


def check_info_keys(keys: Any) -> tuple[Any, ...]:
    if isinstance(keys, str) or not isinstance(keys, Iterable):
        raise TypeError(f'info_keys must be a list of keys, such as ["cost"], not {keys!r}')
    return tuple(dict.fromkeys(keys))


class InfoArrays:
    def __init__(self, keys: Iterable[Any], shape: tuple[int, int], forms: Forms) -> None:
        self._keys, self._forms = [(key, f"_{key}") for key in keys], forms
        self.arrays = StepArrays(shape)

    def store(self, cell: Cell, infos: Mapping[Any, Any]) -> None:
        """Keep the chosen keys of `infos`, which are those of n envs in Gymnasium's layout."""
        for key, mask_key in self._keys:
            if key in infos:
                self._store((), key, infos[key], infos[mask_key], cell)

    def finish(self, any_ended: bool) -> tuple[dict[Any, Any], Forms]:
        """The nested arrays and their forms. A key that no env gave has zeros and a false mask, so that a
        learner's code need not ask whether it is there."""
        if not self._keys:
            return {}, {}
        arrays, forms = self.arrays, dict(self._forms)
        given = {path[0] for path in (*arrays, *forms)}
        forms |= {path: (array.dtype, array.shape[2:]) for path, array in arrays.items()}
        blanks = StepArrays(arrays.shape)
        for path, (dtype, shape) in forms.items():
            if path in arrays or not _conflicts(path, arrays):
                blanks[path] = arrays[path] if path in arrays else arrays.blank(shape, dtype)
        for key, mask_key in self._keys:
            if key not in given:
                if any_ended:  # Many keys come only at the end of an episode.
                    warnings.warn(
                        f"no env has given the info {key!r} so far, although episodes have ended; check its "
                        "spelling in info_keys",
                        stacklevel=1,
                    )
                blanks[key,], blanks[mask_key,] = (arrays.blank((), np.dtype(kind)) for kind in (float, bool))
        return blanks.nested(), {path: forms[path] for path in blanks if path in forms}

    def _store(self, parent: Path, key: Any, column: Any, mask: Array, cell: Cell) -> None:
        path = (*parent, key)
        if isinstance(column, dict):
            for inner, part in column.items():
                if f"_{inner}" in column:
                    self._store(path, inner, part, column[f"_{inner}"], cell)
        else:
            if column.dtype.kind == "O":
                is_flags = {bool, np.bool_}.issuperset(map(type, column[mask]))
                column = column.astype(bool) if is_flags else deepcopy(column)
            self._check(path, column)
            self.arrays.put(path, cell, column)
        self.arrays.put((*parent, f"_{key}"), cell, mask)

    def _check(self, path: Path, column: Array) -> None:
        if (known := self.arrays.get(path)) is None:
            fits = not _conflicts(path, self.arrays)
        else:
            fits = known.shape[2:] == column.shape[1:]
        if not fits:
            raise ValueError(
                f"the info {name_of(path)} has changed its shape, so it cannot be kept as one array; leave "
                "it out of info_keys, or call reset to drop the unfinished rollout"
            )


def _conflicts(path: Path, others: Iterable[Path]) -> list[Path]:
    """Those that have an array where a new path has a dict, or the other way round."""
    return [other for other in others if path[: len(other)] == other[: len(path)]]
