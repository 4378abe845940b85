"""Rounding to a half type without a store, since expressions have no half types."""

import math

from shaped.dtypes import Dtype, bf16, compute_type, f32, i32
from shaped.ir.scalar import Scalar, bitcast, isnan, round, shift_right, where


def as_stored(x: Scalar, dtype: Dtype) -> Scalar:
    """What `x` would be after a store as `dtype` and a load: the nearest value, ties to even."""
    if dtype is compute_type(dtype):
        return x
    dropped, bits = 16 if dtype is bf16 else 13, bitcast(x, i32)
    unit = 1 << dropped
    normal = bitcast((bits + (unit // 2 - 1) + (shift_right(bits, dropped) & 1)) & -unit, f32)
    if dtype is bf16:
        return where(isnan(x), x, normal)
    finite = where(abs(x) < 2.0**-14, round(x * 2.0**24) * 2.0**-24, normal)
    return where(abs(x) < 65520, finite, x * math.inf)
