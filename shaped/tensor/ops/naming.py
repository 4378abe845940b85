"""Giving names to axes. The data is not touched."""

from shaped.dims import Shape
from shaped.shapes import axes, regrouping
from shaped.shapes.axes import Axis
from shaped.tensor.dispatch import apply
from shaped.tensor.plan import Partial, Plan, Specs, each, operation
from shaped.tensor.spec import Spec
from shaped.tensor.value import Value


def named(x: Value, /, *dims: int | type[int]) -> Value:
    """`x` with its axes named. It checks the rank and any size given, and changes no name."""
    return apply(_named(*dims), (x,))


def rename(x: Value, /, axis: Axis, new: int | type[int]) -> Value:
    """`x` with one axis under another name."""
    return apply(_rename(axis, new), (x,))


@operation
def _named(specs: Specs, *dims: int | type[int]) -> Plan:
    (x,) = specs
    return _relabel(x, regrouping.named("named", x.shape, dims))


@operation
def _rename(specs: Specs, axis: Axis, new: int | type[int]) -> Plan:
    (x,) = specs
    at = axes.find("rename", x.shape, axis)
    dim = regrouping.label("rename", x.shape, int(x.shape[at]), new)
    return _relabel(x, axes.replaced(x.shape, at, dim))


def _relabel(x: Spec, shape: Shape) -> Plan:
    return Plan(x.viewed(shape, x.layout.strides), None, each(Partial(lambda g: g)))
