"""Inverse distribution functions, which turn uniform numbers into others."""

import math

from shaped.ir.scalar import Scalar, erfc, exp, log, maximum, minimum, sqrt, where


def normal(p: Scalar) -> Scalar:
    """The standard normal's quantile, to 1e-8, in f64.

    Hastings's estimate (Abramowitz and Stegun, 26.2.23) is refined by one step of Halley's method.
    """
    tail = maximum(minimum(p, 1 - p), 1e-300)
    t = sqrt(-2 * log(tail))
    above = 2.515517 + t * (0.802853 + t * 0.010328)
    below = 1 + t * (1.432788 + t * (0.189269 + t * 0.001308))
    z = above / below - t
    step = (erfc(-z / math.sqrt(2)) / 2 - tail) * math.sqrt(2 * math.pi) * exp(z * z / 2)
    z -= step / (1 + z * step / 2)
    return where(p < 0.5, z, -z)


def truncated_normal(p: Scalar, mean: Scalar, std: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """A normal's quantile, which rounding cannot take outside [low, high]."""
    return minimum(maximum(mean + std * normal(p), low), high)
