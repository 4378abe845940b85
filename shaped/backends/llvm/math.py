"""Transcendental functions in exact operations, which vectorise where the C library's do not."""

import functools
import math

from shaped.dtypes import Dtype, f32, i32
from shaped.ir.expr import Expr
from shaped.ir.scalar import Scalar, bitcast, element, muladd, shift_left, shift_right, where


@functools.cache
def approximation(op: str, dtype: Dtype) -> Expr | None:
    """An expression for `op` of the inputs, or None to leave it to the C library."""
    return _exp(element(0, f32)).expr if (op, dtype) == ("exp", f32) else None


def _exp(x: Scalar) -> Scalar:
    """2^n e^r, where n is the whole number nearest to x / log 2."""
    x = where(x < -104, -104, where(x > 89, 89, x))
    shifted = muladd(x, 1 / math.log(2), 1.5 * 2**23)
    n = shifted - 1.5 * 2**23
    r = muladd(n, 0.693359375 - math.log(2), muladd(n, -0.693359375, x))
    series = muladd(r, 1 / math.factorial(7), 1 / math.factorial(6))
    for power in reversed(range(6)):
        series = muladd(series, r, 1 / math.factorial(power))
    # 2^n is applied in halves, since it alone may be out of range.
    biased = bitcast(shifted, i32) + 254
    half = shift_right(biased & 0x1FF, 1)
    return series * bitcast(shift_left(half, 23), f32) * bitcast(shift_left(biased - half, 23), f32)
