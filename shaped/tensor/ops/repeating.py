"""Ops that repeat elements along axes that broadcasting would not invent."""

import math

from shaped import dims, dtypes
from shaped.dims import describe
from shaped.dtypes import Number
from shaped.errors import ShapeError
from shaped.shapes import axes
from shaped.shapes.axes import Axis
from shaped.tensor.ops.arithmetic import mul
from shaped.tensor.ops.slicing import narrow
from shaped.tensor.ops.views import broadcast_to, regrouped, unsqueeze
from shaped.tensor.spec import common_device
from shaped.tensor.value import Value, spec_of


def repeat_interleave(x: Value, /, repeats: int, axis: Axis) -> Value:
    """Each element of an axis, `repeats` times in a row. The axis keeps its name."""
    name = "repeat_interleave"
    shape, count = spec_of(name, x).shape, int(dims.as_size(name, repeats))
    at = axes.find(name, shape, axis)
    result = axes.replaced(shape, at, dims.resized(shape[at], shape[at] * count))
    axes.check_limits(name, result)
    if not count:  # onnxruntime would drop a broadcast from 1 to 0 as doing nothing.
        return narrow(x, at, 0, result[at])
    outer_size, inner_size = math.prod(shape[: at + 1]), math.prod(shape[at + 1 :])
    once = regrouped(x, (outer_size, 1, inner_size))
    return regrouped(broadcast_to(once, (outer_size, count, inner_size)), result)


def outer(x: Value, other: Value, /) -> Value:
    """The matrix of x[i] * other[j], for two vectors."""
    a, b = spec_of("outer", x), spec_of("outer", other)
    if (len(a.shape), len(b.shape)) != (1, 1):
        problem = f"needs two vectors, not {describe(a.shape)} and {describe(b.shape)}"
        raise ShapeError("outer", f"{problem}. For more axes, use einsum.", a.shape, b.shape)
    dtypes.require("outer", dtypes.common("outer", a.dtype, b.dtype), Number)
    common_device("outer", (a, b))
    return mul(broadcast_to(unsqueeze(x, 1), (*a.shape, *b.shape)), other)
