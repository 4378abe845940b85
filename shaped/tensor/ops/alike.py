"""New tensors with the dims, dtype and device of another. They are constants, and off its tape."""

from shaped import dtypes
from shaped.dtypes import Floating
from shaped.tensor.lifting import as_number
from shaped.tensor.ops import creation
from shaped.tensor.value import Value, spec_of


def zeros_like(x: Value, /) -> Value:
    """Zeros, with the shape, dtype and device of `x`."""
    return _filled("zeros_like", x, 0)


def ones_like(x: Value, /) -> Value:
    """Ones, with the shape, dtype and device of `x`."""
    return _filled("ones_like", x, 1)


def full_like(x: Value, /, value: float) -> Value:
    """`value` everywhere, with the shape, dtype and device of `x`."""
    return _filled("full_like", x, value)


def _filled(op: str, x: Value, value: float) -> Value:
    like = spec_of(op, x)
    return creation.full(like.device, like.shape, as_number(op, value, like.dtype), like.dtype)


def uniform_like(x: Value, /, *, low: float = 0.0, high: float = 1.0) -> Value:
    """Random numbers, uniform in [low, high), with the shape, dtype and device of `x`."""
    like = spec_of("uniform_like", x)
    dtypes.require("uniform_like", like.dtype, Floating)
    return creation.uniform(like.device, like.shape, like.dtype, low=low, high=high)


def normal_like(x: Value, /, *, mean: float = 0.0, std: float = 1.0) -> Value:
    """Random numbers, normally distributed, with the shape, dtype and device of `x`."""
    like = spec_of("normal_like", x)
    dtypes.require("normal_like", like.dtype, Floating)
    return creation.normal(like.device, like.shape, like.dtype, mean=mean, std=std)
