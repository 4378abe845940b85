"""Random numbers as a function of a counter, so that every device draws the same ones.

The generator is SplitMix64 (Steele, Lea and Flood, 2014). Its state only ever grows by `GAMMA`,
so element `i` of a draw is computed directly, from the state at the start of the draw.
"""

import math

from shaped.dtypes import Dtype, f32, f64, i32
from shaped.ir.scalar import Scalar, cos, counter, log, shift_left, shift_right, sqrt, where


def signed(bits: int) -> int:
    """The low 64 bits of `bits`, as an i64."""
    return (bits + 2**63) % 2**64 - 2**63


GAMMA = signed(0x9E3779B97F4A7C15)
_ROUNDS = ((30, signed(0xBF58476D1CE4E5B9)), (27, signed(0x94D049BB133111EB)))


def bits(state: Scalar) -> Scalar:
    """64 random bits for each element."""
    z = state + (counter() + 1) * GAMMA
    for shift, multiplier in _ROUNDS:
        z = (z ^ shift_right(z, shift)) * multiplier
    return z ^ shift_right(z, 31)


def unit(random: Scalar, dtype: Dtype) -> Scalar:
    """A uniform number in [0, 1), from as many of the top bits as `dtype` holds exactly."""
    if dtype is f64:
        return shift_right(random, 11).astype(f64) * 2.0**-53
    return shift_right(random, 40).astype(i32).astype(f32) * 2.0**-24


def uniform(state: Scalar, low: Scalar, high: Scalar, last: Scalar) -> Scalar:
    """Uniform in [low, high). Rounding could reach `high`, so `last` is the value before it."""
    u = unit(bits(state), low.dtype)
    value = low + (high - low) * u
    return where(value > last, last, value)


def normal(state: Scalar, mean: Scalar, std: Scalar) -> Scalar:
    """Normal, by the Box-Muller transform of the upper and lower halves of one draw."""
    random = bits(state)
    tail = (shift_right(random, 32).astype(mean.dtype) + 0.5) * 2.0**-32
    angle = 2 * math.pi * unit(shift_left(random, 32), mean.dtype)
    return mean + std * (sqrt(-2 * log(tail)) * cos(angle))


def dropout(x: Scalar, state: Scalar, p: Scalar) -> Scalar:
    """0 with probability `p`, and else x / (1 - p). The mask is the same in every dtype."""
    return where(unit(bits(state), f32) < p.astype(f32), 0, x * (1 / (1 - p)))
