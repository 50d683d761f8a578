"""OpenCV's area resize, for a stream of images in which most rows stay as they were."""

import functools
import math
from typing import Any

import numpy as np

#: In a taller band, OpenCV's rounding could give a row another weight than the same row of the next band.
MAX_BAND_HEIGHT = 64
#: Comparing costs time too. After so many images in a row that had mostly changed, it pauses for so many.
PATIENCE, PAUSE = 3, 40


class Resizer:
    """Gives what `cv2.resize(image, size, interpolation=cv2.INTER_AREA)` gives, as a new array.

    From 210 rows to 84, each band of 5 rows alone decides 2 rows of the result, with the same weights in
    every band. So only the bands that differ from the last image are resized. What it keeps is only a
    cache: no result depends on the images that came before.
    """

    def __init__(self) -> None:
        #: The last image's shape and size; None while the arrays below may disagree.
        self._geometry: Any = None
        #: That image and its result, each as uint8 [bands, bytes]. Never lent.
        self._bands = self._results = np.empty((0, 0), np.uint8)
        self._result_shape: tuple[int, ...] = ()
        self._misses = 0

    def __call__(self, image: Any, size: Any) -> Any:
        if type(image) is not np.ndarray or image.dtype != np.uint8 or not _is_size(size):
            return _resize(image, size)
        if self._misses >= PATIENCE:
            self._misses = (self._misses + 1) % (PATIENCE + PAUSE)
            return _resize(image, size)
        geometry = image.shape, size
        count = _count_bands(*geometry)
        if count == 1:
            return _resize(image, size)
        bands = np.ascontiguousarray(image).reshape(count, -1)
        last, self._geometry = self._geometry, None
        changed = _differing_rows(bands, self._bands) if geometry == last else range(count)
        self._misses = self._misses + 1 if len(changed) > count / 2 else 0
        if self._misses:
            result = _resize(image, size)
            self._bands, self._results = bands.copy(), result.reshape(count, -1)
            self._result_shape = result.shape
        elif len(changed):
            self._bands[changed] = part = bands.take(changed, 0)
            part = _resize(part.reshape(-1, *image.shape[1:]), (size[0], size[1] // count * len(changed)))
            self._results[changed] = part.reshape(len(changed), -1)
        self._geometry = geometry
        return self._results.reshape(self._result_shape).copy()


def _resize(image: Any, size: Any) -> Any:
    import cv2

    return cv2.resize(image, size, interpolation=cv2.INTER_AREA)


def _is_size(size: Any) -> bool:
    return type(size) is tuple and len(size) == 2 and type(size[0]) is type(size[1]) is int


def _differing_rows(first: Any, second: Any) -> Any:
    if first.shape[1] % 8 == 0:
        first, second = first.view(np.uint64), second.view(np.uint64)
    return np.logical_or.reduce(first != second, 1).nonzero()[0]


@functools.lru_cache(64)
def _count_bands(shape: tuple[int, ...], size: tuple[int, int]) -> int:
    """Into how many bands an image can be cut; 1 where that would be inexact, or no faster."""
    width, height = size
    if len(shape) < 2 or shape[2:] not in ((), (1,), (3,), (4,)):
        return 1
    # To enlarge either side, OpenCV interpolates between bands. For whole ratios it has quick code.
    if not (0 < height <= shape[0] and 0 < width <= shape[1]) or shape[0] % height == shape[1] % width == 0:
        return 1
    count = math.gcd(shape[0], height)
    rows = shape[0] // count
    if rows > MAX_BAND_HEIGHT:
        return 1
    # Builds of OpenCV differ, so try this one.
    noise = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    apart = [_resize(band, (width, height // count)) for band in np.split(noise, count)]
    return count if np.array_equal(np.concatenate(apart), _resize(noise, size)) else 1
