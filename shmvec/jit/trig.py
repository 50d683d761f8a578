"""A sine and cosine that vectorise. A call to the C library's keeps a loop to one env at a time."""

import math

import numba
import numpy as np

# Two floats that sum to pi/2. The first has 33 bits, so its multiples below 2^20 are exact.
_HIGH, _LOW = float.fromhex("0x1.921fb544p+0"), float.fromhex("0x1.0b4611a626331p-34")
# Taylor coefficients, highest first. Within pi/4 of zero, the first term left out is below 5e-17.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7, 0, -1))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, 1, -1))


@numba.njit(forceinline=True)
def _polynomial(c: tuple[float, ...], x: float) -> float:
    square = x * x
    high = c[0] * square + (c[1] * x + c[2])
    return high * (square * square) + ((c[3] * x + c[4]) * square + (c[5] * x + c[6]))


@numba.njit(forceinline=True)
def sincos(x: float) -> tuple[float, float]:
    """`(sin(x), cos(x))`, each within 3e-16 for |x| < 1e6. Beyond that the error is about 1e-16 * |x|."""
    quarters = np.rint(x * (2 / math.pi))
    rest = x - quarters * _HIGH - quarters * _LOW
    square = rest * rest
    sine = rest + rest * square * _polynomial(_SINE, square)
    cosine = (1.0 - 0.5 * square) + square * square * _polynomial(_COSINE, square)
    # Kept as a float: AVX2 cannot convert doubles to 64-bit integers.
    quadrant = quarters - 4.0 * np.floor(0.25 * quarters)
    if abs(quadrant - 2.0) == 1.0:
        sine, cosine = cosine, -sine
    return (-sine, -cosine) if quadrant >= 2.0 else (sine, cosine)
