"""Pooling over the last two axes."""

import math
from dataclasses import dataclass

from shaped import dtypes
from shaped.composites.pooling import (
    AveragePool,
    AverageUnpool,
    Extreme,
    ExtremePlaces,
    ExtremePool,
)
from shaped.dims import Shape
from shaped.dtypes import Floating, Number, i64
from shaped.ir.layout import Layout
from shaped.shapes import sliding
from shaped.shapes.sliding import Padding, PerAxis, Slides
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.convolving import hashable
from shaped.tensor.ops.gathering import Lookup
from shaped.tensor.ops.views import regrouped
from shaped.tensor.plan import Partial, Plan, Planned, Specs, each, operation
from shaped.tensor.value import Value


def max_pool2d(
    x: Value,
    /,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The largest element of each window, or NaN if it has one. `stride` defaults to `kernel`.

    The gradient goes to the first of equal elements, or to the last NaN.
    """
    settings = map(hashable, (kernel, stride, padding, dilation))
    return apply(_max_pool2d(bool(ceil_mode), *settings), (x,))


def min_pool2d(
    x: Value,
    /,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Value:
    """The smallest element of each window, by the rules of `max_pool2d`."""
    settings = map(hashable, (kernel, stride, padding, dilation))
    return apply(_min_pool2d(bool(ceil_mode), *settings), (x,))


def avg_pool2d(
    x: Value,
    /,
    kernel: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Value:
    """The mean of each window. Padding counts as zeros, unless `count_include_pad` is false."""
    settings = map(hashable, (kernel, stride, padding, dilation))
    return apply(_avg_pool2d(bool(count_include_pad), bool(ceil_mode), *settings), (x,))


@operation
def _max_pool2d(specs: Specs, ceil_mode: bool, *settings: object) -> Plan:
    return _extreme_pool(specs, "max", ceil_mode, *settings)


@operation
def _min_pool2d(specs: Specs, ceil_mode: bool, *settings: object) -> Plan:
    return _extreme_pool(specs, "min", ceil_mode, *settings)


def _extreme_pool(specs: Specs, extreme: Extreme, ceil_mode: bool, *settings: object) -> Plan:
    (x,), op = specs, f"{extreme}_pool2d"
    dtypes.require(op, x.dtype, Number)
    slides = sliding.pool_slides(op, *settings)
    out = x.dense(sliding.pool(op, x.shape, slides, ceil_mode))

    planes = math.prod(x.shape[:-2])
    whole, windows = ((planes, math.prod(y.shape[-2:])) for y in (x, out))
    locate = Planned(_locate, out.shape, windows, slides, extreme)
    scatter = Planned(Lookup(op, whole, 1, windows, (0,), (0, 1)).scatter)

    def pull(g: Value, image: Value) -> Value:
        return regrouped(apply(scatter, (regrouped(g, windows), apply(locate, (image,)))), x.shape)

    work = ExtremePool(x.layout, out.layout, slides, extreme)
    return Plan(out, work, each(Partial(pull, saves=(0,))))


def _locate(specs: Specs, pooled: Shape, flat: Shape, slides: Slides, extreme: Extreme) -> Plan:
    (x,) = specs
    work = ExtremePlaces(x.layout, Layout.dense(i64, pooled), slides, extreme)
    return Plan(x.dense(flat, i64), work)


@operation
def _avg_pool2d(specs: Specs, count_padding: bool, ceil_mode: bool, *settings: object) -> Plan:
    (x,), op = specs, "avg_pool2d"
    dtypes.require(op, x.dtype, Floating)
    slides = sliding.pool_slides(op, *settings)
    shape = sliding.pool(op, x.shape, slides, ceil_mode)
    return _Average(x.shape, shape, slides, count_padding).pool(specs)


@dataclass(frozen=True)
class _Average:
    """Averaging windows and sharing among their taps are each other's gradient."""

    image: Shape
    pooled: Shape
    slides: Slides
    count_padding: bool

    def pool(self, specs: Specs) -> Plan:
        out, undo = specs[0].dense(self.pooled), Planned(self.unpool)
        work = AveragePool(specs[0].layout, out.layout, self.slides, self.count_padding)
        return Plan(out, work, each(Partial(lambda g: apply(undo, (g,)))))

    def unpool(self, specs: Specs) -> Plan:
        out, undo = specs[0].dense(self.image), Planned(self.pool)
        work = AverageUnpool(out.layout, specs[0].layout, self.slides, self.count_padding)
        return Plan(out, work, each(Partial(lambda g: apply(undo, (g,)))))
