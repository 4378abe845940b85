"""Losses. `nn` exports them."""

from collections.abc import Callable
from typing import Literal, TypeAlias, get_args

from shaped import dtypes
from shaped.dims import describe
from shaped.dtypes import Dtype, Floating, Integer, f64, i64
from shaped.errors import ShapeError
from shaped.formulas import losses, rows
from shaped.ir.scalar import Scalar, fold_sum, number
from shaped.shapes import matching
from shaped.tensor.dispatch import apply
from shaped.tensor.lifting import as_number
from shaped.tensor.ops.conversion import astype
from shaped.tensor.ops.noise import probability
from shaped.tensor.ops.reductions import position_in_row
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.sweep import Sweep, elements, per_point, per_row, suffix
from shaped.tensor.value import Value

Reduce: TypeAlias = Literal["mean", "sum", "none"]


def _validate(op: str, reduction: Reduce) -> Reduce:
    if reduction not in get_args(Reduce):
        raise ValueError(f'{op}: reduction is "mean", "sum" or "none", not {reduction!r}')
    return reduction


def cross_entropy(
    logits: Value,
    target: Value,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduce = "mean",
) -> Value:
    """-log softmax(logits)[target]. The class axis is the last, and `target` has all the others.

    Positions whose target is `ignore_index` count neither in the sum nor in the mean's divisor.
    """
    ignored = as_number("cross_entropy", ignore_index, i64)
    smoothing = probability("cross_entropy", label_smoothing)
    each = apply(_cross_entropy(smoothing > 0), (logits, target), (ignored, smoothing))
    dtype = logits._spec.dtype
    if _validate("cross_entropy", reduction) == "none":
        return astype(each, dtype)
    return apply(_labelled_total(reduction, dtype), (each, target), (ignored,))


@operation
def _cross_entropy(specs: Specs, smoothed: bool) -> Plan:
    (logits, target), name = specs, "cross_entropy"
    dtypes.require(name, logits.dtype, Floating)
    dtypes.require(name, target.dtype, Integer, "target")
    rest = matching.unify(logits.shape[:-1], target.shape)
    if rest is None or logits.shape[-1:] in ((), (0,)):
        problem = (
            f"the logits {describe(logits.shape)} need the shape of the target "
            f"{describe(target.shape)}, and then an axis of classes"
        )
        raise ShapeError(name, problem, logits.shape, target.shape)
    space, folded = (*rest, logits.shape[-1]), (len(rest),)
    x, label = elements(specs)
    smoothing = number(1, logits.dtype) if smoothed else None
    loss = losses.cross_entropy(x, label.astype(i64), number(0, i64), smoothing)
    return Sweep(
        name,
        space,
        places=(suffix(space, space), suffix(rest, rest)),
        outputs=(per_row(loss, loss.dtype, space, folded, keepdims=False),),
        folded=folded,
        counters=(position_in_row(space, folded),),
        numbers=(i64, f64),
    ).plan(specs)


@operation
def _labelled_total(specs: Specs, reduction: Reduce, dtype: Dtype) -> Plan:
    loss, label = elements(specs)
    mean = losses.labelled_mean(loss, label.astype(i64), number(0, i64))
    space = specs[0].shape
    every = suffix(space, space)
    out = per_row(mean if reduction == "mean" else fold_sum(loss), dtype, space, every, False)
    return Sweep(reduction, space, (every, every), (out,), every, numbers=(i64,)).plan(specs)


def mse_loss(prediction: Value, target: Value, *, reduction: Reduce = "mean") -> Value:
    """(prediction - target)². The two have one shape: neither stretches."""
    return apply(
        _elementwise_loss("mse_loss", losses.squared_error, reduction), (prediction, target)
    )


@operation
def _elementwise_loss(
    specs: Specs, name: str, formula: Callable[..., Scalar], reduction: Reduce
) -> Plan:
    prediction, target = specs
    dtype = dtypes.common(name, prediction.dtype, target.dtype)
    dtypes.require(name, dtype, Floating)
    space = matching.same(name, prediction.shape, target.shape)
    loss, every = formula(*elements(specs)), suffix(space, space)
    if _validate(name, reduction) == "none":
        return Sweep(name, space, (every, every), (per_point(loss, dtype, space),)).plan(specs)
    total = rows.mean(loss) if reduction == "mean" else fold_sum(loss)
    out = per_row(total, dtype, space, every, keepdims=False)
    return Sweep(name, space, (every, every), (out,), every).plan(specs)
