"""Ops that transform each row along an axis, and keep the shape."""

from collections.abc import Callable

from shaped import dtypes
from shaped.dtypes import Floating, Number
from shaped.formulas import rows
from shaped.ir.primitives import Scan
from shaped.ir.scalar import Scalar, element
from shaped.shapes.axes import Axis, find
from shaped.tensor.dispatch import apply
from shaped.tensor.plan import Partial, Plan, Specs, each, operation
from shaped.tensor.sweep import Pullback, Sweep, per_point, suffix
from shaped.tensor.value import Value


def softmax(x: Value, /, axis: Axis = -1) -> Value:
    """exp(x) / sum(exp(x)) along an axis. An entry of -inf gives exactly 0."""
    return apply(_softmax(axis), (x,))


def log_softmax(x: Value, /, axis: Axis = -1) -> Value:
    """x - logsumexp(x) along an axis."""
    return apply(_log_softmax(axis), (x,))


@operation
def _softmax(specs: Specs, axis: Axis) -> Plan:
    return _along(specs, axis, rows.softmax, rows.softmax_pullback)


@operation
def _log_softmax(specs: Specs, axis: Axis) -> Plan:
    return _along(specs, axis, rows.log_softmax, rows.log_softmax_pullback)


def _along(
    specs: Specs, axis: Axis, formula: Callable[[Scalar], Scalar], pullback: Pullback
) -> Plan:
    (x,), name = specs, formula.__name__
    dtypes.require(name, x.dtype, Floating)
    return Sweep(
        name,
        x.shape,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(formula(element(0, x.dtype)), x.dtype, x.shape),),
        folded=(find(name, x.shape, axis),),
        pullback=pullback,
    ).plan(specs)


def cumsum(
    x: Value, /, axis: Axis = -1, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Running sums. `exclusive` leaves each element out of its own, and `reverse` starts last."""
    return apply(_cumsum(axis, bool(exclusive), bool(reverse)), (x,))


@operation
def _cumsum(specs: Specs, axis: Axis, exclusive: bool, reverse: bool) -> Plan:
    (x,) = specs
    dtypes.require("cumsum", x.dtype, Number)
    at, out = find("cumsum", x.shape, axis), x.dense()
    order = [*(i for i in range(len(x.shape)) if i != at), at]
    work = Scan(x.layout.permuted(order), out.layout.permuted(order), exclusive, reverse)
    opposite = Partial(lambda g: cumsum(g, at, exclusive=exclusive, reverse=not reverse))
    return Plan(out, work, each(opposite))
