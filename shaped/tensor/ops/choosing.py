"""Choosing positions along an axis: all in order, the best few, or at random."""

from shaped import dims, dtypes
from shaped.composites.ranking import TopK
from shaped.dims import describe, describe_dim
from shaped.dtypes import Floating, Number, i64
from shaped.errors import ShapeError
from shaped.formulas import random, ranking
from shaped.ir.layout import dense_strides
from shaped.ir.scalar import element, number
from shaped.shapes.axes import Axis, find, replaced
from shaped.tensor import generator
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.gathering import gather
from shaped.tensor.ops.reductions import argmax
from shaped.tensor.ops.tracing import detach
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.spec import Place
from shaped.tensor.sweep import Sweep, per_point, suffix
from shaped.tensor.value import Value, spec_of


def sort(x: Value, /, axis: Axis = -1, *, descending: bool = False) -> tuple[Value, Value]:
    """The elements of an axis in order, and their indices, which are `argsort`'s."""
    indices = _order("sort", x, axis, descending)
    return gather(x, axis, indices), indices


def argsort(x: Value, /, axis: Axis = -1, *, descending: bool = False) -> Value:
    """The indices that put an axis in order. NaN is the largest, and ties keep their order."""
    return _order("argsort", x, axis, descending)


def _order(op: str, x: Value, axis: Axis, descending: bool) -> Value:
    spec = spec_of(op, x)
    dtypes.require(op, spec.dtype, Number)
    at = find(op, spec.shape, axis)
    return apply(_topk(spec.shape[at], at, bool(descending)), (x,))


def topk(x: Value, /, k: int, axis: Axis = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """The `k` largest elements of an axis, in order, and their indices. It takes `k`'s name.

    NaN is larger than any number, and of equal elements the earlier comes first.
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
    out = x.dense(replaced(x.shape, at, k), i64)
    order = [*replaced(tuple(range(len(x.shape))), at), at]
    return Plan(out, TopK(x.layout.permuted(order), out.layout.permuted(order), largest))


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


def randperm(device: Place, /, size: int) -> Value:
    """0, 1, ..., size - 1 in a random order, in `i64`. The axis has the name of `size`."""
    size = dims.as_size("randperm", size)
    return argsort(apply(_randperm(device, size), (), (generator.draw(int(size)),)))


@operation
def _randperm(specs: Specs, device: Place, size: int) -> Plan:
    """The keys to sort by. SplitMix64 never repeats itself, so none tie."""
    out = per_point(random.bits(number(0, i64)), i64, (size,))
    sweep = Sweep("randperm", (size,), (), (out,), counters=((1,),), numbers=(i64,))
    return sweep.plan((), device)
