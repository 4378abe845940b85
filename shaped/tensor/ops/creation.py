"""Constructors. Each is a method of `Device`."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from shaped import dims, dtypes
from shaped.dtypes import Dtype, Floating, Integer, Number, f32, f64, i64
from shaped.formulas import random
from shaped.formulas.arithmetic import remainder
from shaped.ir.layout import dense_strides
from shaped.ir.scalar import Scalar, counter, maximum, number, shift_right, where
from shaped.shapes.axes import as_shape
from shaped.tensor import generator
from shaped.tensor.dispatch import apply
from shaped.tensor.lifting import as_number, passed_as
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.spec import Place
from shaped.tensor.sweep import Sweep, per_point
from shaped.tensor.value import Value


def zeros(device: Place, /, shape: Sequence[int], dtype: Dtype = f32) -> Value:
    """A tensor of zeros."""
    return _filled("zeros", device, shape, 0, dtype)


def ones(device: Place, /, shape: Sequence[int], dtype: Dtype = f32) -> Value:
    """A tensor of ones."""
    return _filled("ones", device, shape, 1, dtype)


def full(device: Place, /, shape: Sequence[int], value: float, dtype: Dtype = f32) -> Value:
    """A tensor with `value` everywhere."""
    return _filled("full", device, shape, value, dtype)


def _filled(op: str, device: Place, shape: Sequence[int], value: float, dtype: Dtype) -> Value:
    shape, passed = as_shape(op, shape), as_number(op, value, dtypes.validate(op, dtype))
    return apply(_full(op, device, dtype, *shape), (), (passed,))


def arange(device: Place, /, size: int, dtype: Dtype = i64) -> Value:
    """0, 1, ..., size - 1, along an axis that has the name of `size`."""
    if dims.is_index(dtype):
        raise TypeError("arange: takes a size, and starts at 0. For another start, add it.")
    size, dtype = dims.as_size("arange", size), _of_family("arange", dtype, Number)
    return apply(_arange(device, dtype, size), ())


def linspace(device: Place, /, start: float, end: float, steps: int, dtype: Dtype = f32) -> Value:
    """Evenly spaced numbers from `start` to `end`, along an axis that has the name of `steps`."""
    steps, dtype = dims.as_size("linspace", steps), _of_family("linspace", dtype, Floating)
    ends = [as_number("linspace", x, dtype) for x in (start, end)]
    return apply(_linspace(device, dtype, steps), (), (*ends, steps - 1))


def eye(device: Place, /, size: int, dtype: Dtype = f32) -> Value:
    """The identity matrix. Both of its axes have the name of `size`."""
    return apply(_eye(device, dtypes.validate("eye", dtype), dims.as_size("eye", size)), ())


def uniform(
    device: Place,
    /,
    shape: Sequence[int],
    dtype: Dtype = f32,
    *,
    low: float = 0.0,
    high: float = 1.0,
) -> Value:
    """Random numbers, uniform in [low, high)."""
    shape, dtype = as_shape("uniform", shape), _of_family("uniform", dtype, Floating)
    low, high = as_number("uniform", low, dtype), as_number("uniform", high, dtype)
    with np.errstate(over="ignore"):
        top, bottom = dtype.type(high), dtype.type(low)
        held = top, bottom, dtypes.compute_type(dtype).type(high - low)
    if not (low <= high and all(math.isfinite(x) for x in held)):
        raise ValueError(
            f"uniform: needs low <= high, and a span that is finite in {dtype.__name__}, "
            f"not {low} and {high}"
        )
    last = np.nextafter(top, bottom)
    numbers = generator.draw(math.prod(shape)), low, high, float(last)
    return apply(_random(random.uniform, 3, device, dtype, *shape), (), numbers)


def normal(
    device: Place,
    /,
    shape: Sequence[int],
    dtype: Dtype = f32,
    *,
    mean: float = 0.0,
    std: float = 1.0,
) -> Value:
    """Random numbers, normally distributed."""
    shape, dtype = as_shape("normal", shape), _of_family("normal", dtype, Floating)
    mean, std = as_number("normal", mean, dtype), as_number("normal", std, dtype)
    if not std >= 0:
        raise ValueError(f"normal: std cannot be {std}")
    numbers = generator.draw(math.prod(shape)), mean, std
    return apply(_random(random.normal, 2, device, dtype, *shape), (), numbers)


def randint(
    device: Place, /, low: int, high: int, shape: Sequence[int], dtype: Dtype = i64
) -> Value:
    """Random integers in [low, high). Each is a remainder of 63 random bits."""
    shape, dtype = as_shape("randint", shape), _of_family("randint", dtype, Integer)
    if not (dims.is_index(low) and dims.is_index(high)):
        raise TypeError(f"randint: low and high must be ints, not {low!r} and {high!r}")
    low, span = int(low), int(high) - int(low)
    if not 0 < span < 2**63:
        raise ValueError(f"randint: needs 0 < high - low < 2**63, not {low} and {high}")
    for extreme in low, low + span - 1:
        as_number("randint", extreme, dtype)
    return apply(_randint(device, dtype, *shape), (), (generator.draw(math.prod(shape)), low, span))


def _of_family(op: str, dtype: Dtype, family: Dtype) -> Dtype:
    dtypes.require(op, dtypes.validate(op, dtype), family, "dtype")
    return dtype


@operation
def _full(specs: Specs, op: str, device: Place, dtype: Dtype, *shape: int) -> Plan:
    out = per_point(number(0, dtype), dtype, shape)
    return Sweep(op, shape, (), (out,), numbers=(passed_as(dtype),)).plan((), device)


@operation
def _arange(specs: Specs, device: Place, dtype: Dtype, size: int) -> Plan:
    shape = (size,)
    as_number("arange", max(size - 1, 0), dtype)
    out = per_point(counter(), dtype, shape)
    return Sweep("arange", shape, (), (out,), counters=((1,),)).plan((), device)


@operation
def _linspace(specs: Specs, device: Place, dtype: Dtype, size: int) -> Plan:
    """Each half counts from its own end, so that both ends are exact."""
    start, end, last, i = number(0, dtype), number(1, dtype), number(2, i64), counter()
    step = (end - start) / maximum(last, 1).astype(dtype)
    rising, falling = start + step * i.astype(dtype), end - step * (last - i).astype(dtype)
    out = per_point(where(2 * i <= last, rising, falling), dtype, (size,))
    sweep = Sweep("linspace", (size,), (), (out,), counters=((1,),), numbers=(f64, f64, i64))
    return sweep.plan((), device)


@operation
def _eye(specs: Specs, device: Place, dtype: Dtype, size: int) -> Plan:
    out = per_point(counter() == 0, dtype, (size, size))
    return Sweep("eye", (size, size), (), (out,), counters=((-1, 1),)).plan((), device)


@operation
def _randint(specs: Specs, device: Place, dtype: Dtype, *shape: int) -> Plan:
    state, low, span = (number(i, i64) for i in range(3))
    out = per_point(low + remainder(shift_right(random.bits(state), 1), span), dtype, shape)
    counters = (dense_strides(shape),)
    return Sweep("randint", shape, (), (out,), counters=counters, numbers=(i64,) * 3).plan(
        (), device
    )


@operation
def _random(
    specs: Specs,
    formula: Callable[..., Scalar],
    count: int,
    device: Place,
    dtype: Dtype,
    *shape: int,
) -> Plan:
    value = formula(number(0, i64), *(number(1 + i, dtype) for i in range(count)))
    return Sweep(
        formula.__name__,
        shape,
        places=(),
        outputs=(per_point(value, dtype, shape),),
        counters=(dense_strides(shape),),
        numbers=(i64, *[f64] * count),
    ).plan((), device)
