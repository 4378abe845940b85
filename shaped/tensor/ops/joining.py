"""Joining tensors along an axis, old or new."""

from collections.abc import Sequence

from shaped import dtypes
from shaped.errors import ShapeError
from shaped.shapes import axes, matching, regrouping
from shaped.shapes.axes import Axis
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.windows import Window, assemble
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.value import Value


def concat(x: Value, other: Value, /, axis: Axis, *, into: int | type[int] | None = None) -> Value:
    """`x` and then `other` along an axis, which becomes `Sum[A, B]`, or the name `into`."""
    return apply(_concat(axis, into), (x, other))


@operation
def _concat(specs: Specs, axis: Axis, into: int | type[int] | None) -> Plan:
    a, b = specs
    dtypes.common("concat", a.dtype, b.dtype)
    at = axes.find("concat", a.shape, axis)
    shape = regrouping.concat("concat", a.shape, b.shape, at, into)
    first = Window.along(shape, at, range(a.shape[at]), a.shape)
    second = Window.along(shape, at, range(a.shape[at], shape[at]), b.shape)
    return assemble(specs, shape, (first, second), "concat")


def stack(tensors: Sequence[Value], /, dim: int | type[int] = int, *, axis: int = 0) -> Value:
    """Tensors of one shape, along a new axis that is named `dim`."""
    if isinstance(tensors, Value):
        raise TypeError("stack: takes a list of tensors, not one tensor")
    return apply(_stack(dim, axis), tuple(tensors))


@operation
def _stack(specs: Specs, dim: int | type[int], axis: int) -> Plan:
    if not specs:
        raise ShapeError("stack", "needs at least one tensor")
    dtypes.common("stack", *(x.dtype for x in specs))
    part = specs[0].shape
    for x in specs:
        part = matching.same("stack", part, x.shape)
    at = axes.find_gap("stack", part, axis)
    if type(dim) is int and dim != len(specs):
        problem = f"dim={dim} is not the new axis's name or size. Give its position as axis={dim}."
        raise ShapeError("stack", problem, part)
    new = regrouping.label("stack", (*part[:at], len(specs), *part[at:]), len(specs), dim)
    shape = (*part[:at], new, *part[at:])
    windows = [Window.along(shape, at, i, x.shape) for i, x in enumerate(specs)]
    return assemble(specs, shape, windows, "stack")
