"""Choosing positions along an axis: the best few, or one at random."""

from collections.abc import Sequence

from shaped import dims, dtypes
from shaped.dims import ONE, describe, describe_dim
from shaped.dtypes import Floating, Number, i64
from shaped.errors import ShapeError
from shaped.formulas import random, ranking
from shaped.ir.layout import Layout, dense_strides
from shaped.ir.primitives import SCRATCH, Map, Program, Ref, Step, aligned, zero
from shaped.ir.scalar import Scalar, element, number
from shaped.shapes.axes import Axis, find, replaced
from shaped.tensor import generator
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.gathering import gather
from shaped.tensor.ops.reductions import argmax, position_in_row
from shaped.tensor.ops.tracing import detach
from shaped.tensor.ops.windows import Window
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.sweep import Sweep, per_point, suffix
from shaped.tensor.value import Value, spec_of


def topk(x: Value, /, k: int, axis: Axis = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest elements of an axis, in order, and their indices. It takes `k`'s name.

    NaN is larger than any number, and of equal elements the earlier comes first. Each of the `k`
    costs a pass over the axis, so this is no way to sort a long one.
    """
    indices = apply(_topk(k, axis, bool(largest)), (x,))
    return gather(x, axis, indices), indices


@operation
def _topk(specs: Specs, k: int, axis: Axis, largest: bool) -> Plan:
    (x,) = specs
    dtypes.require("topk", x.dtype, Number)
    at, k = find("topk", x.shape, axis), dims.as_size("topk", k)
    if k > x.shape[at]:
        problem = f"k is {k}, more than {describe_dim(x.shape[at])} in {describe(x.shape)}"
        raise ShapeError("topk", problem, x.shape)
    out, row = x.dense(replaced(x.shape, at, k), i64), replaced(x.shape, at, ONE)
    if not k:
        return Plan(out, Program((Step(zero(out.layout), (Ref(1),)),)))
    key = ranking.key(element(0, x.dtype), largest)
    keys = Layout.dense(key.dtype, row)
    step, indices = Window.along(out.shape, at, range(1, 2), row).within(out.layout)

    def kernel(results: Sequence[Scalar], *last: Layout) -> Map:
        values, counters = tuple(y.expr for y in results), (position_in_row(x.shape, (at,)),)
        return Map(
            x.layout.sizes, values, (x.layout, *last), (keys, indices), (at,), counters, name="topk"
        )

    def slots(place: int) -> tuple[Ref, Ref]:
        """Where one place's keys and indices go. Only the last keys are read again."""
        return Ref(SCRATCH, place % 2 * aligned(keys.nbytes)), Ref(1, place * step)

    first = kernel(ranking.first(key))
    later = kernel(ranking.after(key, element(1, key.dtype), element(2, i64)), keys, indices)
    steps = [Step(first, (Ref(0), *slots(0)))]
    steps += [Step(later, (Ref(0), *slots(place - 1), *slots(place))) for place in range(1, k)]
    return Plan(out, Program(tuple(steps), 2 * aligned(keys.nbytes)))


def categorical(x: Value, /, axis: Axis = -1, *, keepdims: bool = False) -> Value:
    """An index along an axis, drawn with the probabilities softmax(x).

    A logit of -inf is never drawn, so long as its row has one that is finite.
    """
    spec = spec_of("categorical", x)
    at = find("categorical", spec.shape, axis)
    if not spec.shape[at]:
        problem = f"an empty axis of {describe(spec.shape)} has none to choose"
        raise ShapeError("categorical", problem, spec.shape)
    noisy = apply(_categorical(), (detach(x),), (generator.draw(spec.layout.elements),))
    return argmax(noisy, at, keepdims=keepdims)


@operation
def _categorical(specs: Specs) -> Plan:
    (x,) = specs
    dtypes.require("categorical", x.dtype, Floating)
    logit = element(0, x.dtype)
    noisy = logit + ranking.gumbel(random.bits(number(0, i64)), logit.dtype)
    return Sweep(
        "categorical",
        x.shape,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(noisy, logit.dtype, x.shape),),
        counters=(dense_strides(x.shape),),
        numbers=(i64,),
    ).plan(specs)
