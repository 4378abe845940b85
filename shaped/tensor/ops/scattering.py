"""Adding to a tensor at positions that another holds. These are the transposes of gathering."""

from shaped import dtypes
from shaped.dims import ONE, Shape, describe
from shaped.dtypes import Floating, Integer
from shaped.errors import OutOfRange, ShapeError
from shaped.shapes import axes, matching
from shaped.shapes.axes import Axis
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.arithmetic import add
from shaped.tensor.ops.gathering import Lookup
from shaped.tensor.ops.views import broadcast_to, regrouped
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.spec import common_device
from shaped.tensor.value import Value, spec_of


def scatter_add(x: Value, /, axis: Axis, index: Value, source: Value) -> Value:
    """`x`, with each element of `source` added where `gather(axis, index)` would read it.

    `index` and `source` have one shape, which is `x`'s outside the axis.
    """
    at, shape = _checked("scatter_add", x, axis, index, source)
    matching.same("scatter_add", index._spec.shape, shape)
    return add(x, apply(_scatter_add(at, x._spec.shape[at], "scatter_add"), (source, index)))


def index_add(x: Value, /, axis: Axis, index: Value, source: Value) -> Value:
    """`x`, with each slice of `source` added where `take(axis, index)` would read it.

    `index` is a vector, as long as that axis of `source`. Slices with one index add up.
    """
    at, shape = _checked("index_add", x, axis, index, source)
    matching.same("index_add", index._spec.shape, shape[at : at + 1])
    column = regrouped(index, (shape[at], *[ONE] * (len(shape) - at - 1)))
    spread = broadcast_to(column, tuple(map(int, shape)))
    return add(x, apply(_scatter_add(at, x._spec.shape[at], "index_add"), (source, spread)))


def _checked(op: str, x: Value, axis: Axis, index: Value, source: Value) -> tuple[int, Shape]:
    """The position of the axis, and the shape of `source`."""
    table, places, values = specs = [spec_of(op, operand) for operand in (x, index, source)]
    common_device(op, specs)
    dtypes.require(op, dtypes.common(op, table.dtype, values.dtype), Floating)
    dtypes.require(op, places.dtype, Integer, "index")
    at = axes.find(op, table.shape, axis)
    others = matching.unify(axes.replaced(table.shape, at), axes.replaced(values.shape, at))
    if others is None or len(values.shape) != len(table.shape):
        problem = f"the source {describe(values.shape)} must match {describe(table.shape)}"
        raise ShapeError(op, f"{problem} outside axis {at}", table.shape, values.shape)
    if values.layout.elements and not table.shape[at]:
        raise OutOfRange(op, f"axis {at} of {describe(table.shape)} is empty", table.shape)
    return at, values.shape


@operation
def _scatter_add(specs: Specs, axis: int, size: int, name: str) -> Plan:
    """The sums alone, in a field of zeros."""
    shape = specs[0].shape
    every = tuple(range(len(shape)))
    table = axes.replaced(shape, axis, size)
    return Lookup(name, table, axis, shape, axes.replaced(every, axis), every).scatter(specs)
