"""Ops that keep some elements and replace the others, by position or by value."""

import operator
from collections.abc import Callable

from shaped import dims, dtypes
from shaped.dims import describe
from shaped.dtypes import Dtype, Integer, i64
from shaped.errors import ShapeError
from shaped.ir import scalar
from shaped.ir.scalar import Scalar, checked, counter, element, number, where
from shaped.tensor.dispatch import apply
from shaped.tensor.lifting import Pointwise, as_number
from shaped.tensor.ops.reductions import position_in_row
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.sweep import Sweep, per_point, suffix
from shaped.tensor.value import Value


def tril(x: Value, /, diagonal: int = 0) -> Value:
    """Each matrix of `x`, with zeros above a diagonal. 0 is the main one, and 1 lies above it."""
    return apply(_triangle("tril", operator.le), (x,), (as_number("tril", diagonal, i64),))


def triu(x: Value, /, diagonal: int = 0) -> Value:
    """Each matrix of `x`, with zeros below a diagonal. 0 is the main one, and 1 lies above it."""
    return apply(_triangle("triu", operator.ge), (x,), (as_number("triu", diagonal, i64),))


@operation
def _triangle(specs: Specs, name: str, keeps: Callable[[Scalar, Scalar], Scalar]) -> Plan:
    (x,) = specs
    if len(x.shape) < 2:
        raise ShapeError(
            name, f"needs a matrix or a batch of them, not {describe(x.shape)}", x.shape
        )
    column_less_row = (*[0] * (len(x.shape) - 2), -1, 1)
    value = where(keeps(counter(), number(0, i64)), element(0, x.dtype), 0)
    return Sweep(
        name,
        x.shape,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(value, x.dtype, x.shape),),
        counters=(column_less_row,),
        numbers=(i64,),
    ).plan(specs)


_nans_to = Pointwise(lambda x, value: where(scalar.isnan(x), value, x), name="nans_to")


def nans_to(x: Value, /, value: float) -> Value:
    """`x`, with `value` in place of each NaN. The gradient there is 0."""
    return _nans_to(x, value)


def one_hot(x: Value, /, classes: int, dtype: Dtype = i64) -> Value:
    """A new last axis, `classes`, that is 1 at each index in `x` and 0 elsewhere.

    An index outside the axis is an error.
    """
    return apply(_one_hot(classes, dtype), (x,))


@operation
def _one_hot(specs: Specs, classes: int, dtype: Dtype) -> Plan:
    (x,) = specs
    dtypes.require("one_hot", x.dtype, Integer)
    space, folded = (*x.shape, dims.as_size("one_hot", classes)), (len(x.shape),)
    if not classes:
        raise ShapeError("one_hot", "needs at least one class", x.shape)
    hit = counter() == checked(element(0, x.dtype))
    return Sweep(
        "one_hot",
        space,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(hit, dtypes.validate("one_hot", dtype), space),),
        folded=folded,
        counters=(position_in_row(space, folded),),
    ).plan(specs)
