"""Moving elements along an axis. The shape stays as it is."""

import math
from collections.abc import Sequence
from typing import Any

from shaped.dtypes import i64
from shaped.errors import ShapeError
from shaped.ir.primitives import Program, Ref, Step, copy
from shaped.shapes.axes import Axis, find, find_all, replaced
from shaped.tensor.dispatch import apply
from shaped.tensor.lifting import as_number
from shaped.tensor.ops.conversion import snapshot
from shaped.tensor.ops.views import regrouped
from shaped.tensor.ops.windows import Window, cut
from shaped.tensor.plan import Partial, Plan, Specs, each, operation
from shaped.tensor.value import Value, spec_of


def flip(x: Value, /, axis: Axis | Sequence[Axis], *axes: Axis) -> Value:
    """`x` in reverse order along each of the axes. It is a view."""
    return apply(_flip(*_listed(axis), *axes), (x,))


@operation
def _flip(specs: Specs, *axes: Axis) -> Plan:
    shape = specs[0].shape
    flipped = find_all("flip", shape, axes)
    picks = tuple(range(size)[:: -1 if i in flipped else 1] for i, size in enumerate(shape))
    return cut(specs, Window(picks, shape))


def roll(
    x: Value, /, shift: int | Sequence[int], axis: Axis | Sequence[Axis] | None = None
) -> Value:
    """`x` moved `shift` places along an axis. What falls off the end comes back at the start.

    Several axes take a shift each. With no axis, the elements move in row-major order.
    """
    shape = spec_of("roll", x).shape
    if axis is None:
        return regrouped(roll(regrouped(x, (math.prod(shape),)), shift, 0), shape)
    shifts, axes = _listed(shift), _listed(axis)
    if len(shifts) != len(axes):
        raise ShapeError("roll", f"needs one shift for each axis, not {shift} for {axis}", shape)
    x = snapshot(x)
    for places, along in zip(shifts, axes, strict=True):
        at = find("roll", shape, along)
        x = apply(_roll(at, int(as_number("roll", places, i64))), (x,))
    return x


@operation
def _roll(specs: Specs, axis: int, shift: int) -> Plan:
    (x,) = specs
    out, places = x.dense(), range(x.shape[axis])
    turn = shift % (len(places) or 1)
    cut_at = len(places) - turn
    steps = []
    for source, target in ((places[:cut_at], places[turn:]), (places[cut_at:], places[:turn])):
        part = replaced(x.shape, axis, len(source))
        start, read = Window.along(x.shape, axis, source, part).within(x.layout)
        end, written = Window.along(x.shape, axis, target, part).within(out.layout)
        steps.append(Step(copy(read, written), (Ref(0, start), Ref(1, end))))
    back = Partial(lambda g: roll(g, -shift, axis))
    return Plan(out, Program(tuple(steps), independent=True), each(back))


def _listed(given: Any) -> Sequence[Any]:
    return given if isinstance(given, tuple | list) else (given,)
