"""Running means and variances."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shmvec.buffers.tree import Array
from shmvec.compiled.cached import cached_kernel

EPSILON = 1e-8  #: Added to a variance before dividing by its root.

_NATIVE = {np.dtype(kind) for kind in (np.float32, np.float64, np.uint8)}


class NotFiniteError(ValueError):
    """A batch would have made the statistics NaN or infinite for good. `row` is the sample at fault."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


@dataclass(frozen=True, eq=False)
class RunningStats:
    """The mean and variance of each element of the samples seen so far.

    It is a value: methods return a new one, so an update is a single store, and a snapshot is free.
    To pool several workers, let each add its samples to an empty one, and merge those into the total.
    """

    count: int
    mean: Array  #: float64, in the shape of one sample.
    squares: Array  #: float64, in that shape: the sum of squared distances from the mean.

    @classmethod
    def empty(cls, shape: tuple[int, ...] = ()) -> Self:
        return cls(0, np.zeros(shape), np.zeros(shape))

    @property
    def var(self) -> Array:
        """The population variance; ones before the first sample."""
        return np.asarray(self.squares / self.count) if self.count else np.ones(self.mean.shape)

    def updated(self, batch: Any) -> Self:
        """These statistics with the samples of `batch` [n, ...] added. Any leading axes will do, or none."""
        rows = self._rows(np.asarray(batch))
        if not len(rows):
            return self
        mean, squares = self.mean.copy(), self.squares.copy()
        if not _add(rows, self.count, mean.reshape(-1), squares.reshape(-1)):
            row = int(np.abs(rows).max(axis=1).argmax())  # NaN counts as the largest.
            value = rows[row, np.abs(rows[row]).argmax()]
            raise NotFiniteError(f"a sample holds {value}, which would ruin the running statistics", row)
        return type(self)(self.count + len(rows), mean, squares)

    def merged(self, other: "RunningStats") -> Self:
        """The statistics of the samples of both."""
        if other.mean.shape != self.mean.shape:
            raise ValueError(f"cannot merge statistics of shapes {self.mean.shape} and {other.mean.shape}")
        if not other.count:
            return self
        mean, squares = self.mean.copy(), self.squares.copy()
        ours, theirs = (mean.reshape(-1), squares.reshape(-1)), (other.mean.ravel(), other.squares.ravel())
        _pool(self.count, *ours, other.count, *theirs)
        return type(self)(self.count + other.count, mean, squares)

    def normalize(self, batch: Any, clip: float = math.inf, dtype: Any = np.float32) -> Array:
        """`(batch - mean) / sqrt(var + EPSILON)` within ±`clip`, as a new float32 or float64 array."""
        rows = self._rows(array := np.asarray(batch))
        out = np.empty(rows.shape, dtype)
        _standardize(rows, self.count, self.mean.ravel(), self.squares.ravel(), float(clip), out)
        return out.reshape(array.shape)

    def _rows(self, batch: Array) -> Array:
        """`batch` as the kernels take it, which check no bounds: [samples, elements], contiguous."""
        shape = self.mean.shape
        leading = batch.ndim - len(shape)
        if leading < 0 or batch.shape[leading:] != shape or self.squares.shape != shape:
            raise ValueError(f"the statistics are of samples of shape {shape}, but got shape {batch.shape}")
        rows = np.ascontiguousarray(batch, batch.dtype if batch.dtype in _NATIVE else np.float64)
        return rows.reshape(math.prod(batch.shape[:leading]), self.mean.size)


@cached_kernel
def _pool(
    count: int, mean: Array, squares: Array, other_count: int, other_mean: Array, other_squares: Array
) -> None:
    share = other_count / (count + other_count)
    for i in range(len(mean)):
        gap = other_mean[i] - mean[i]
        mean[i] += gap * share
        squares[i] += other_squares[i] + count * share * gap * gap


@cached_kernel
def _add(rows: Array, count: int, mean: Array, squares: Array) -> bool:
    """Returns whether all is finite. Two passes, as a sum of raw squares cancels when the mean is large."""
    samples, size = rows.shape
    batch_mean, batch_squares = np.zeros(size), np.zeros(size)
    for row in range(samples):
        for i in range(size):
            batch_mean[i] += rows[row, i]
    for i in range(size):
        batch_mean[i] /= samples
    for row in range(samples):
        for i in range(size):
            gap = rows[row, i] - batch_mean[i]
            batch_squares[i] += gap * gap
    _pool(count, mean, squares, samples, batch_mean, batch_squares)
    finite = True
    for i in range(size):
        finite &= math.isfinite(squares[i])
    return finite


@cached_kernel
def _standardize(rows: Array, count: int, mean: Array, squares: Array, clip: float, out: Array) -> None:
    samples, size = rows.shape
    scale = np.empty(size)
    for i in range(size):
        scale[i] = 1 / math.sqrt(squares[i] / count + EPSILON) if count else 1.0
    for row in range(samples):
        for i in range(size):
            score = (rows[row, i] - mean[i]) * scale[i]
            out[row, i] = clip if score > clip else -clip if score < -clip else score
