"""Windows: strided parts of a tensor. Slicing reads one, and joining writes several."""

from collections.abc import Sequence
from typing import NamedTuple

from shaped.dims import Shape
from shaped.ir.layout import Layout, canonical
from shaped.ir.primitives import Program, Ref, Step, copy, zero
from shaped.tensor.dispatch import apply
from shaped.tensor.plan import Op, Partial, Plan, Planned, Specs, each
from shaped.tensor.spec import Spec, common_device


class Window(NamedTuple):
    """A part of a tensor, with its own `shape`."""

    picks: tuple[int | range | None, ...]
    """For each axis in turn: an index, which drops it, or a range of them. None adds an axis."""
    shape: Shape

    @staticmethod
    def along(whole: Shape, axis: int, pick: int | range, shape: Shape) -> "Window":
        """The part that takes `pick` from one axis, and all of the others."""
        return Window(tuple(pick if i == axis else range(n) for i, n in enumerate(whole)), shape)

    def within(self, whole: Layout) -> tuple[int, Layout]:
        """The window's offset in bytes, and its layout."""
        offset, strides, remaining = 0, [], iter(whole.strides)
        for pick in self.picks:
            stride = 0 if pick is None else next(remaining)
            if isinstance(pick, int):
                offset += pick * stride
            else:
                offset += pick.start * stride if pick else 0
                strides.append(pick.step * stride if pick else 0)
        sizes = tuple(map(int, self.shape))
        layout = Layout(whole.dtype, sizes, canonical(sizes, strides))
        return offset * whole.dtype.itemsize if layout.elements else 0, layout


def cut(specs: Specs, window: Window) -> Plan:
    """The plan that views a window. Its gradient is that window in a field of zeros."""
    (x,) = specs
    offset, layout = window.within(x.layout)
    undo: Op = Planned(assemble, x.shape, [window])
    backward = each(Partial(lambda g: apply(undo, (g,))))
    return Plan(x.viewed(window.shape, layout.strides), None, backward, offset=offset)


def assemble(specs: Specs, shape: Shape, windows: Sequence[Window], name: str = "assemble") -> Plan:
    """The plan that writes each operand to its window of a new tensor, and zeros to the rest."""
    out = Spec(shape, specs[0].dtype, common_device(name, specs))
    slot, steps = len(specs), []
    has_gaps = sum(x.layout.elements for x in specs) < out.layout.elements
    if has_gaps:
        steps.append(Step(zero(out.layout), (Ref(slot),)))
    for position, (x, window) in enumerate(zip(specs, windows, strict=True)):
        offset, layout = window.within(out.layout)
        steps.append(Step(copy(x.layout, layout), (Ref(position), Ref(slot, offset))))

    def reading(window: Window) -> Partial:
        op = Planned(cut, window)
        return Partial(lambda g: apply(op, (g,)))

    return Plan(out, Program(tuple(steps), independent=not has_gaps), each(*map(reading, windows)))
