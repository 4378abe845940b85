"""Functions of one element that are not scalar operations of their own, but nearly."""

from shaped.dtypes import Floating, u8
from shaped.formulas.formula import pointwise
from shaped.ir.scalar import Scalar, copysign, isnan, maximum, minimum, sqrt, where


@pointwise()
def square(x: Scalar) -> Scalar:
    """x²."""
    return x * x


@pointwise(derivative=lambda x, y: -y * y)
def reciprocal(x: Scalar) -> Scalar:
    """1 / x."""
    return 1 / x


@pointwise(derivative=lambda x, y: -0.5 * y * y * y)
def rsqrt(x: Scalar) -> Scalar:
    """1 / √x."""
    return 1 / sqrt(x)


@pointwise(derivative=lambda x, y: 0)
def sign(x: Scalar) -> Scalar:
    """-1, 0 or 1, and NaN for NaN. The gradient is 0."""
    if issubclass(x.dtype, Floating):
        return where(x == 0, 0, where(isnan(x), x, copysign(1, x)))
    return minimum(x if x.dtype is u8 else maximum(x, -1), 1)


@pointwise(derivative=lambda x, y: where(x < 0, 1, -1))
def minus_abs(x: Scalar) -> Scalar:
    """-|x|, for folding a smooth function onto one side. All its derivatives stay right at 0."""
    return -abs(x)
