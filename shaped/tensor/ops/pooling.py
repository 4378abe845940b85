"""Pooling over the last two axes."""

import math
from collections.abc import Callable

from shaped import dtypes
from shaped.composites.pooling import (
    AveragePool,
    AverageUnpool,
    Extreme,
    ExtremePlaces,
    ExtremePool,
    ExtremeUnpool,
)
from shaped.dims import Shape
from shaped.dtypes import Floating, Number, i64
from shaped.ir.layout import Layout
from shaped.records import record
from shaped.shapes import sliding
from shaped.shapes.sliding import Padding, PerAxis, Slides, hashable
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.gathering import Lookup
from shaped.tensor.ops.tracing import detach
from shaped.tensor.ops.views import regrouped
from shaped.tensor.plan import Partial, Plan, Planned, Specs, each, operation
from shaped.tensor.spec import Spec, common_device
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
    work = ExtremePool(x.layout, out.layout, slides, extreme)
    choice = _Choice(op, x.shape, out.shape, slides, extreme)
    return Plan(out, work, each(Partial(choice.spreader(), saves=(0,))))


@record
class _Choice:
    """Moves values between the windows and the places of an image's extremes."""

    name: str
    image: Shape
    pooled: Shape
    slides: Slides
    extreme: Extreme

    def spreader(self) -> Callable[[Value, Value], Value]:
        """From a value for each window and the image, their sums at the extremes."""
        if ExtremeUnpool.suits(self.slides):
            unpool = Planned(self._unpool)
            return lambda g, image: apply(unpool, (detach(image), g))
        return self._indexing(self._lookup().scatter, self.pooled, self.image)

    def _unpool(self, specs: Specs) -> Plan:
        image, pooled = specs
        out = Spec(self.image, pooled.dtype, common_device(self.name, specs))
        work = ExtremeUnpool(image.layout, pooled.layout, self.slides, out.layout, self.extreme)
        pick = self._indexing(self._lookup().gather, self.image, self.pooled)
        return Plan(out, work, each(None, Partial(pick, saves=(0,))))

    def _lookup(self) -> Lookup:
        return Lookup(self.name, _flat(self.image), 1, _flat(self.pooled), (0,), (0, 1))

    def _indexing(
        self, planner: Callable[[Specs], Plan], before: Shape, after: Shape
    ) -> Callable[[Value, Value], Value]:
        locate, move = Planned(self._locate), Planned(planner)

        def run(values: Value, image: Value) -> Value:
            places = apply(locate, (image,))
            return regrouped(apply(move, (regrouped(values, _flat(before)), places)), after)

        return run

    def _locate(self, specs: Specs) -> Plan:
        places = Layout.dense(i64, self.pooled)
        work = ExtremePlaces(specs[0].layout, places, self.slides, self.extreme)
        return Plan(specs[0].dense(_flat(self.pooled), i64), work)


def _flat(shape: Shape) -> Shape:
    return math.prod(shape[:-2]), math.prod(shape[-2:])


@operation
def _avg_pool2d(specs: Specs, count_padding: bool, ceil_mode: bool, *settings: object) -> Plan:
    (x,), op = specs, "avg_pool2d"
    dtypes.require(op, x.dtype, Floating)
    slides = sliding.pool_slides(op, *settings)
    shape = sliding.pool(op, x.shape, slides, ceil_mode)
    return _Average(x.shape, shape, slides, count_padding).pool(specs)


@record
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
