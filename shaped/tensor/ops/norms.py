"""Normalisation, for the modules in `nn`. Each is one kernel.

`parameters` is a weight and a bias, a weight alone, or nothing.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from shaped import dims, dtypes
from shaped.dims import Shape, describe, describe_dim
from shaped.dtypes import Floating, f64
from shaped.errors import ShapeError
from shaped.formulas.norms import Moments, affine, running
from shaped.ir.scalar import Scalar, fold_sum, number
from shaped.tensor.dispatch import apply, apply_all
from shaped.tensor.ops.views import regrouped
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.sweep import Places, Sweep, elements, per_point, per_row, suffix
from shaped.tensor.value import Value, spec_of


class Statistics(NamedTuple):
    """What batch normalisation has seen: each channel's mean and variance, and how many batches."""

    mean: Value
    variance: Value
    batches: Value


def layer_norm(x: Value, dim: int, parameters: Sequence[Value], eps: float) -> Value:
    """Gives each row of the last axis, `dim`, a mean of 0 and a variance of 1."""
    return apply(_last_axis("LayerNorm", dim, True), (x, *parameters), (eps,))


def rms_norm(x: Value, dim: int, parameters: Sequence[Value], eps: float) -> Value:
    """Gives each row of the last axis, `dim`, a mean square of 1."""
    return apply(_last_axis("RMSNorm", dim, False), (x, *parameters), (eps,))


@operation
def _last_axis(specs: Specs, name: str, dim: int, centred: bool) -> Plan:
    space = _with_dim(name, specs, -1, dim)
    last = (len(space) - 1,)
    return _normalizing(name, specs, space, last, last, centred).plan(specs)


def group_norm(
    x: Value, channels: int, groups: int, parameters: Sequence[Value], eps: float
) -> Value:
    """Standardizes each example's groups of channels, which are axis 1, with the axes after it."""
    shape = _with_dim("GroupNorm", (spec_of("GroupNorm", x),), 1, channels)
    parts = groups, channels // groups
    grouped = regrouped(x, (shape[0], *parts, math.prod(shape[2:])))
    operands = grouped, *(regrouped(parameter, parts) for parameter in parameters)
    return regrouped(apply(_group_norm(), operands, (eps,)), shape)


@operation
def _group_norm(specs: Specs) -> Plan:
    return _normalizing("GroupNorm", specs, specs[0].shape, (2, 3), (1, 2), True).plan(specs)


def batch_norm(x: Value, channels: int, parameters: Sequence[Value], eps: float) -> Value:
    """Standardizes each channel, of axis 1, over all the other axes."""
    return apply(_batch_norm(channels, False), (x, *parameters), (eps,))


def tracking_batch_norm(
    x: Value,
    parameters: Sequence[Value],
    eps: float,
    seen: Statistics,
    momentum: float | None,
) -> tuple[Value, Value, Value]:
    """`batch_norm`, and the running mean and variance after it. No momentum is a plain average."""
    numbers = eps, -1.0 if momentum is None else momentum
    y, mean, variance = apply_all(
        _batch_norm(seen.mean._spec.shape[0], True), (x, *parameters, *seen), numbers
    )
    return y, mean, variance


@operation
def _batch_norm(specs: Specs, channels: int, tracking: bool) -> Plan:
    name, floats = "BatchNorm", specs[:-1] if tracking else specs
    space = _with_dim(name, specs, 1, channels)
    dtype = dtypes.common(name, *(spec.dtype for spec in floats))
    folded = (0, *range(2, len(space)))
    if math.prod(space[axis] for axis in folded) < 2:
        problem = (
            f"batch statistics need more than one value for each channel, not {describe(space)}"
        )
        raise ShapeError(name, problem, space)
    sweep = _normalizing(name, specs[:-3] if tracking else specs, space, folded, (1,), True)
    if not tracking:
        return sweep.plan(specs)
    x, *_, mean, variance, batches = elements(specs)
    updated = running(Moments(mean, variance), Moments.of(x, True), number(1, dtype), batches)
    return dataclasses.replace(
        sweep,
        places=(*sweep.places, (1,), (1,), ()),
        outputs=(*sweep.outputs, *(per_row(new, dtype, space, folded, False) for new in updated)),
        numbers=(f64, f64),
    ).plan(specs)


def fixed_batch_norm(
    x: Value, mean: Value, variance: Value, parameters: Sequence[Value], eps: float
) -> Value:
    """Standardizes each channel, of axis 1, by statistics that are given."""
    return apply(_fixed_batch_norm(), (x, mean, variance, *parameters), (eps,))


@operation
def _fixed_batch_norm(specs: Specs) -> Plan:
    space = _with_dim("BatchNorm", specs, 1, specs[1].shape[0])
    dtype = dtypes.common("BatchNorm", *(spec.dtype for spec in specs))
    x, mean, variance, *parameters = elements(specs)
    value = affine(Moments(mean, variance).standardized(x, number(0, dtype)), *parameters)
    places = suffix(space, space), *[(1,)] * (len(specs) - 1)
    out = per_point(value, dtype, space)
    return Sweep("BatchNorm", space, places, (out,), numbers=(f64,)).plan(specs)


def _with_dim(name: str, specs: Specs, axis: int, dim: int) -> Shape:
    """The first operand's shape, in which one axis must be `dim`."""
    shape = list(specs[0].shape)
    dtypes.require(name, specs[0].dtype, Floating)
    both = dims.unify(shape[axis], dim) if -len(shape) <= axis < len(shape) else None
    if both is None:
        place = "the last axis" if axis == -1 else f"axis {axis}"
        problem = f"{place} of {describe(specs[0].shape)} must be {describe_dim(dim)}"
        raise ShapeError(name, problem, specs[0].shape)
    shape[axis] = both
    return tuple(shape)


def _normalizing(
    name: str, specs: Specs, space: Shape, folded: Places, along: Places, centred: bool
) -> Sweep:
    """Standardizes over the `folded` axes, and applies parameters that lie `along` some axes."""
    dtype = dtypes.common(name, *(spec.dtype for spec in specs))
    (x, *parameters), eps = elements(specs), number(0, dtype)
    moments = Moments.of(x, centred)
    z = moments.standardized(x, eps)
    # A sweep sums a gradient over the axes that its operand was stretched on, but for folded ones.
    is_per_row = all(space[axis] == 1 for axis in folded if axis in along)

    def pullback(g: Scalar, *_: Scalar) -> Sequence[Scalar]:
        shares = [fold_sum(term) if is_per_row else term for term in (g * z, g)]
        return moments.pullback(affine(g, *parameters[:1]), x, eps), *shares

    return Sweep(
        name,
        space,
        places=(suffix(space, space), *[along] * len(parameters)),
        outputs=(per_point(affine(z, *parameters), dtype, space),),
        folded=folded,
        numbers=(f64,),
        pullback=pullback,
    )
