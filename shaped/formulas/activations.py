"""Activations, each with its derivative where the derived one would be slow or inexact."""

import math

from shaped.formulas.formula import pointwise
from shaped.ir.scalar import Scalar, exp, where


@pointwise(derivative=lambda x, y: where(y <= 0, 0, 1))
def relu(x: Scalar) -> Scalar:
    """max(x, 0). The gradient at 0 is 0."""
    return where(x <= 0, 0, x)


def _sigmoid_slope(x: Scalar, y: Scalar) -> Scalar:
    tail = exp(-abs(x))
    return tail / (1 + tail) ** 2


@pointwise(derivative=_sigmoid_slope)
def sigmoid(x: Scalar) -> Scalar:
    """1 / (1 + e^-x), arranged so that neither tail overflows."""
    tail = exp(-abs(x))
    return where(x < 0, tail, 1) / (1 + tail)


_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_SCALE


@pointwise()
def fast_gelu(x: Scalar) -> Scalar:
    """GELU in its tanh form: x (1 + tanh(√(2/π) (x + 0.044715 x³))) / 2."""
    return x * sigmoid(x * (_GELU_SCALE + _GELU_CUBIC * x * x))
