"""Arithmetic that takes more than one scalar operation."""

from shaped.dtypes import Floating
from shaped.formulas.formula import pointwise
from shaped.ir.scalar import Scalar, maximum, minimum, truncated_divmod, where


def _rounded_up(remainder: Scalar, divisor: Scalar) -> Scalar:
    """Whether truncating the quotient moved it up, as it does for a negative one."""
    return (remainder != 0) & ((remainder < 0) != (divisor < 0))


@pointwise(derivative=lambda a, b, y: (0, 0))
def floor_divide(a: Scalar, b: Scalar) -> Scalar:
    """a // b, as in Python."""
    quotient, remainder = truncated_divmod(a, b)
    floored = where(_rounded_up(remainder, b), quotient - 1, quotient)
    return where(b == 0, a / b, floored) if issubclass(a.dtype, Floating) else floored


@pointwise(derivative=lambda a, b, y: (1, -floor_divide(a, b)))
def remainder(a: Scalar, b: Scalar) -> Scalar:
    """a % b, as in Python: the result has the sign of b."""
    _, rest = truncated_divmod(a, b)
    return where(_rounded_up(rest, b), rest + b, rest)


@pointwise(derivative=lambda x, low, y: (where(x < low, 0, 1), where(x < low, 1, 0)))
def at_least(x: Scalar, low: Scalar) -> Scalar:
    """max(x, low), with the whole gradient going to x at the bound."""
    return maximum(x, low)


@pointwise(derivative=lambda x, high, y: (where(x > high, 0, 1), where(x > high, 1, 0)))
def at_most(x: Scalar, high: Scalar) -> Scalar:
    """min(x, high), with the whole gradient going to x at the bound."""
    return minimum(x, high)


@pointwise()
def clamp(x: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """x, limited to [low, high]."""
    return at_most(at_least(x, low), high)
