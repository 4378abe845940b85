"""Joining tensors along an axis, old or new."""

import itertools
from collections.abc import Sequence

from shaped import dtypes
from shaped.dims import Dim, is_index
from shaped.errors import ShapeError
from shaped.shapes import axes, matching, regrouping
from shaped.shapes.axes import Axis
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.windows import Window, assemble
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.value import Value, spec_of


def concat(x: Value, other: Value, /, axis: Axis, *, into: int | type[int] | None = None) -> Value:
    """`x` and then `other` along an axis, which becomes `Sum[A, B]`, or the name `into`."""
    if isinstance(x, list | tuple):
        raise TypeError("concat: joins two tensors. For a list of them, use cat.")
    return apply(_concat(axis, into, "concat"), (x, other))


def cat(tensors: Sequence[Value], /, axis: Axis = 0) -> Value:
    """Any number of tensors, one after another along an axis, which keeps its name."""
    return apply(_concat(axis, None, "cat"), _listed("cat", tensors))


@operation
def _concat(specs: Specs, axis: Axis, into: int | type[int] | None, op: str) -> Plan:
    dtypes.common(op, *(x.dtype for x in specs))
    parts = [x.shape for x in specs]
    at = axes.find(op, parts[0], axis)
    if op == "cat":
        shape = regrouping.cat(op, parts, at)
    else:
        shape = regrouping.concat(op, parts[0], parts[1], at, into)
    ends = itertools.accumulate(part[at] for part in parts)
    windows = [
        Window.along(shape, at, range(end - part[at], end), part)
        for part, end in zip(parts, ends, strict=True)
    ]
    return assemble(specs, shape, windows, op)


def stack(tensors: Sequence[Value], /, into: int | type[int] = int, *, axis: int = 0) -> Value:
    """Tensors of one shape, along a new axis that has the name `into`."""
    return apply(_stack(into, axis), _listed("stack", tensors))


@operation
def _stack(specs: Specs, into: int | type[int], axis: int) -> Plan:
    dtypes.common("stack", *(x.dtype for x in specs))
    part = specs[0].shape
    for x in specs:
        part = matching.same("stack", part, x.shape)
    at = axes.find_gap("stack", part, axis)
    if is_index(into) and not isinstance(into, Dim):
        problem = f"{into} is not a name for the new axis. Give its position as axis={into}."
        raise ShapeError("stack", problem, part)
    new = regrouping.label("stack", (*part[:at], len(specs), *part[at:]), len(specs), into)
    shape = (*part[:at], new, *part[at:])
    windows = [Window.along(shape, at, i, x.shape) for i, x in enumerate(specs)]
    return assemble(specs, shape, windows, "stack")


def _listed(op: str, tensors: Sequence[Value]) -> list[Value]:
    if isinstance(tensors, Value):
        raise TypeError(f"{op}: takes a list of tensors, not one tensor")
    listed = list(tensors)
    if not listed:
        raise ShapeError(op, "needs at least one tensor")
    for x in listed:
        spec_of(op, x)
    return listed
