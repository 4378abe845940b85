"""Ops that repeat elements along axes that broadcasting would not invent."""

import math
from collections.abc import Sequence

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
    at = axes.find("repeat_interleave", spec_of("repeat_interleave", x).shape, axis)
    return _repeated("repeat_interleave", x, repeats, at, at + 1)


def tile(x: Value, repeats: int | Sequence[int], /, *, axis: Axis = -1) -> Value:
    """The whole of an axis, `repeats` times over. The axis keeps its name.

    Several counts are for as many axes, of which `axis` is the last, as in PyTorch.
    """
    shape = spec_of("tile", x).shape
    counts = repeats if isinstance(repeats, tuple | list) else (repeats,)
    end = axes.find("tile", shape, axis) + 1
    if not 0 < len(counts) <= end:
        problem = f"takes a count for some or all of the axes {describe(shape[:end])}"
        raise ShapeError("tile", f"{problem}, not {repeats}. unsqueeze adds an axis.", shape)
    for at, count in enumerate(counts, end - len(counts)):
        x = _repeated("tile", x, count, at, at)
    return x


def _repeated(op: str, x: Value, repeats: object, at: int, block: int) -> Value:
    """`x` with a longer axis `at`: each block of the axes from `block` on is repeated."""
    shape, count = x._spec.shape, int(dims.as_size(op, repeats))
    result = axes.replaced(shape, at, dims.resized(shape[at], shape[at] * count))
    axes.check_limits(op, result)
    if not count:  # onnxruntime would drop a broadcast from 1 to 0 as doing nothing.
        return narrow(x, at, 0, result[at])
    blocks, size = math.prod(shape[:block]), math.prod(shape[block:])
    return regrouped(broadcast_to(regrouped(x, (blocks, 1, size)), (blocks, count, size)), result)


def outer(x: Value, other: Value, /) -> Value:
    """The matrix of x[i] * other[j], for two vectors."""
    a, b = spec_of("outer", x), spec_of("outer", other)
    if (len(a.shape), len(b.shape)) != (1, 1):
        problem = f"needs two vectors, not {describe(a.shape)} and {describe(b.shape)}"
        raise ShapeError("outer", f"{problem}. For more axes, use einsum.", a.shape, b.shape)
    dtypes.require("outer", dtypes.common("outer", a.dtype, b.dtype), Number)
    common_device("outer", (a, b))
    return mul(broadcast_to(unsqueeze(x, 1), (*a.shape, *b.shape)), other)
