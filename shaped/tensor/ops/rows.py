"""Ops that transform each row along an axis, and keep the shape."""

from collections.abc import Callable

from shaped import dtypes
from shaped.dtypes import Floating, Number, f64
from shaped.formulas import lengths, rows
from shaped.ir.primitives import Scan
from shaped.ir.scalar import Scalar, element, number
from shaped.shapes.axes import Axis, find
from shaped.tensor.dispatch import apply
from shaped.tensor.lifting import as_setting
from shaped.tensor.plan import Partial, Plan, Specs, each, operation
from shaped.tensor.sweep import Pullback, Sweep, per_point, suffix
from shaped.tensor.value import Value


def softmax(x: Value, /, axis: Axis = -1) -> Value:
    """exp(x) / sum(exp(x)) along an axis. An entry of -inf gives exactly 0."""
    return apply(_softmax(axis), (x,))


def log_softmax(x: Value, /, axis: Axis = -1) -> Value:
    """x - logsumexp(x) along an axis."""
    return apply(_log_softmax(axis), (x,))


def normalize(x: Value, /, axis: Axis = -1, *, eps: float = 1e-12) -> Value:
    """x / max(norm(x), eps) along an axis: vectors of length 1."""
    return apply(_normalize(axis), (x,), (as_setting("normalize", "eps", eps, least=0),))


@operation
def _softmax(specs: Specs, axis: Axis) -> Plan:
    return _along(specs, axis, rows.softmax, rows.softmax_pullback)


@operation
def _log_softmax(specs: Specs, axis: Axis) -> Plan:
    return _along(specs, axis, rows.log_softmax, rows.log_softmax_pullback)


@operation
def _normalize(specs: Specs, axis: Axis) -> Plan:
    return _along(specs, axis, lengths.normalize, numbers=1)


def _along(
    specs: Specs,
    axis: Axis,
    formula: Callable[..., Scalar],
    pullback: Pullback | None = None,
    numbers: int = 0,
) -> Plan:
    (x,), name = specs, formula.__name__
    dtypes.require(name, x.dtype, Floating)
    value = formula(element(0, x.dtype), *(number(i, x.dtype) for i in range(numbers)))
    return Sweep(
        name,
        x.shape,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(value, x.dtype, x.shape),),
        folded=(find(name, x.shape, axis),),
        numbers=(f64,) * numbers,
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
