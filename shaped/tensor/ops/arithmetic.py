"""Elementwise arithmetic. Operands broadcast, and either may be a Python number."""

import operator

import numpy as np

from shaped.dtypes import Floating, Number
from shaped.formulas import arithmetic as formulas
from shaped.formulas import transcendental
from shaped.ir import scalar
from shaped.tensor.lifting import Pointwise, binary, unary
from shaped.tensor.value import Value

add = binary(operator.add, Number, "add", "x + other.")
sub = binary(operator.sub, Number, "sub", "x - other.")
mul = binary(operator.mul, Number, "mul", "x * other.")
div = binary(operator.truediv, Floating, "div", "x / other.")
floor_divide = binary(
    formulas.floor_divide, Number, "floor_divide", "x // other. An integer over 0 gives 0."
)
remainder = binary(
    formulas.remainder, Number, "remainder", "x % other, with the sign of `other`, as in Python."
)
maximum = binary(
    scalar.maximum, Number, "maximum", "The larger, or NaN if either is. A tie splits the gradient."
)
minimum = binary(
    scalar.minimum,
    Number,
    "minimum",
    "The smaller, or NaN if either is. A tie splits the gradient.",
)
atan2 = binary(
    transcendental.atan2, Floating, "atan2", "atan(x / other), in the quadrant of (other, x)."
)
neg = unary(operator.neg, Number, doc="-x.")

_power = Pointwise(operator.pow)
_whole_powers: dict[object, Pointwise] = {
    n: Pointwise(lambda x, n=n: x**n, name="pow") for n in (2, 3, 4)
}


def pow(x: Value | float, other: Value | float, /) -> Value:
    """x ** other. A negative base needs a whole exponent, or gives NaN."""
    if isinstance(other, int | float | np.number) and other in _whole_powers:
        return _whole_powers[other](x)
    return _power(x, other)


_clamp = Pointwise(formulas.clamp, Number)
_at_least = Pointwise(formulas.at_least, Number, "clamp")
_at_most = Pointwise(formulas.at_most, Number, "clamp")


def clamp(x: Value, /, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    """`x`, limited to [min, max]. Its gradient is 1 at both bounds, and NaN stays NaN."""
    if min is None and max is None:
        raise TypeError("clamp: give min, max or both")
    if max is None:
        return _at_least(x, min)
    return _at_most(x, max) if min is None else _clamp(x, min, max)
