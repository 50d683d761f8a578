"""A sine and cosine that vectorise. A call to the C library's keeps a loop to one env at a time."""

import math
from typing import Any

import numba
import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba.extending import intrinsic

# Two floats that sum to pi/2. The first has 33 bits, so its multiples below 2^20 are exact.
_HIGH, _LOW = float.fromhex("0x1.921fb544p+0"), float.fromhex("0x1.0b4611a626331p-34")
# Adding this rounds a float to an integer, and leaves that in the low bits. AVX2 has no such conversion.
_SHIFT = 1.5 * 2.0**52
# Taylor coefficients, highest first. Within pi/4 of zero, the first term left out is below 5e-17.
_SINE = tuple((-1) ** n / math.factorial(2 * n + 1) for n in range(7, 0, -1))
_COSINE = tuple((-1) ** n / math.factorial(2 * n) for n in range(8, 1, -1))


def _define_fused(typing_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        double = args[0].type
        kind = ir.FunctionType(double, [double] * 3)
        return builder.call(builder.module.declare_intrinsic("llvm.fmuladd", [double], kind), args)

    return numba.float64(numba.float64, numba.float64, numba.float64), generate


#: `a * b + c`, in one instruction if the CPU has it. Unlike fastmath, it rounds alike at every width.
_fused: Any = intrinsic(_define_fused)
if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
    _fused = lambda a, b, c: a * b + c  # noqa: E731


@numba.njit(forceinline=True)
def _polynomial(c: tuple[float, ...], x: float) -> Any:
    """By Estrin's scheme, whose chain of dependent operations is half as long as Horner's."""
    square = x * x
    high = _fused(c[0], square, _fused(c[1], x, c[2]))
    return _fused(high, square * square, _fused(_fused(c[3], x, c[4]), square, _fused(c[5], x, c[6])))


@numba.njit(forceinline=True)
def sincos(x: float) -> tuple[float, float]:
    """`(sin(x), cos(x))`, in a form that lets the loop of a compiled env vectorise, as `math.sin` does not.

    Args:
        x: One angle in radians. Below 1e6 in size, each result is within 3e-16. From there the error is about
            `1e-16 * |x|`, and beyond 1e15 the results mean nothing.
    """
    shifted = _fused(x, 2 / math.pi, _SHIFT)
    quarters, quadrant = shifted - _SHIFT, np.float64(shifted).view(np.int64)
    rest = _fused(quarters, -_LOW, _fused(quarters, -_HIGH, x))
    square = rest * rest
    sine = _fused(rest * square, _polynomial(_SINE, square), rest)
    cosine = _fused(square * square, _polynomial(_COSINE, square), _fused(-0.5, square, 1.0))
    if quadrant & 1:
        sine, cosine = cosine, -sine
    return (-sine, -cosine) if quadrant & 2 else (sine, cosine)
