"""Comparisons, logic on their results, and selection by them."""

import math
import operator

from shaped.dtypes import DType, Floating, Number, bool_
from shaped.ir import scalar
from shaped.shapes import matching
from shaped.tensor.lifting import Pointwise, binary, unary
from shaped.tensor.value import Value, spec_of

eq = binary(operator.eq, DType, "eq", "x == other, elementwise.")
ne = binary(operator.ne, DType, "ne", "x != other, elementwise.")
lt = binary(operator.lt, Number, "lt", "x < other.")
le = binary(operator.le, Number, "le", "x <= other.")
gt = binary(operator.gt, Number, "gt", "x > other.")
ge = binary(operator.ge, Number, "ge", "x >= other.")

logical_and = binary(operator.and_, bool_, "logical_and", "x & other.")
logical_or = binary(operator.or_, bool_, "logical_or", "x | other.")
logical_xor = binary(operator.xor, bool_, "logical_xor", "x ^ other.")
logical_not = unary(operator.invert, bool_, "logical_not", "~x.")

isnan = unary(scalar.isnan, Floating)
isinf = unary(lambda x: abs(x) == math.inf, Floating, "isinf", "Whether `x` is infinite.")
isfinite = unary(lambda x: x - x == 0, Floating, "isfinite", "Whether `x` is not NaN or infinite.")

_where = Pointwise(scalar.where, DType, conditions=1)
_fill = Pointwise(lambda mask, x, value: scalar.where(mask, value, x), DType, "masked_fill", 1)


def where(condition: Value, x: Value | float, other: Value | float, /) -> Value:
    """`x` where `condition` holds, else `other`. What is not chosen gets a gradient of 0."""
    if isinstance(x, int | float) and isinstance(other, int | float):
        raise TypeError(
            "where: one of the two choices must be a tensor, which gives the dtype. "
            "device.full((), value) will do."
        )
    return _where(condition, x, other)


def where_method(x: Value, condition: Value, other: Value | float, /) -> Value:
    """This tensor where `condition` holds, else `other`."""
    return _where(condition, x, other)


def masked_fill(x: Value, /, mask: Value, value: float) -> Value:
    """`x`, with `value` wherever `mask` holds. The mask stretches to `x`, never `x` to it."""
    filled = _fill(mask, x, value)
    if filled._spec.shape != spec_of("masked_fill", x).shape:
        matching.stretch("masked_fill", mask._spec.shape, x._spec.shape)
    return filled
