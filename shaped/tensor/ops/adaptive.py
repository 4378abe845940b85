"""Pooling to a given size, for the modules in `nn`."""

import math
from collections.abc import Sequence

from shaped import dims, dtypes
from shaped.dims import ONE, describe
from shaped.dtypes import Floating
from shaped.errors import ShapeError
from shaped.tensor.observing import observer
from shaped.tensor.ops import reductions
from shaped.tensor.ops.arithmetic import add, div, floor_divide, mul, sub
from shaped.tensor.ops.conversion import astype
from shaped.tensor.ops.creation import arange
from shaped.tensor.ops.gathering import take
from shaped.tensor.ops.logic import lt, where
from shaped.tensor.ops.views import broadcast_to, regrouped
from shaped.tensor.value import Value, spec_of


def adaptive_avg_pool(op: str, x: Value, sizes: Sequence[int]) -> Value:
    """The last axes, each averaged down or up to its size in `sizes`."""
    spec = spec_of(op, x)
    dtypes.require(op, spec.dtype, Floating)
    shape = list(spec.shape)
    if len(shape) < len(sizes) or 0 in shape[-len(sizes) :]:
        wanted = ("length", "height, width")[len(sizes) - 1]
        problem = f"takes (..., {wanted}) with something to average, not {describe(spec.shape)}"
        raise ShapeError(op, problem, spec.shape)
    x = astype(x, dtypes.compute_type(spec.dtype))
    for axis, size in enumerate(sizes, len(shape) - len(sizes)):
        x = _means(x, math.prod(shape[:axis]), int(shape[axis]), math.prod(shape[axis + 1 :]), size)
        shape[axis] = dims.resized(shape[axis], size)
    return astype(regrouped(x, tuple(shape)), spec.dtype)


def _means(x: Value, before: int, old: int, after: int, new: int) -> Value:
    """(before, old, after) to (before, new, after).

    Window `i` covers the elements that meet [i * old / new, (i + 1) * old / new).
    """
    if new == 1 or (old % new == 0 and not observer().generalizes):
        return reductions.mean(regrouped(x, (before, new, old // new, after)), 2)
    device, width = x._spec.device, (old + 2 * new - 2) // new  # No window is wider.
    edges = mul(regrouped(arange(device, new), (new, ONE)), old)
    starts, stops = floor_divide(edges, new), floor_divide(add(edges, old + new - 1), new)
    places = add(broadcast_to(arange(device, width), (new, width)), starts)
    inside = lt(places, stops)
    taps = take(regrouped(x, (before, old, after)), 1, where(inside, places, 0))
    totals = reductions.sum(where(regrouped(inside, (new, width, ONE)), taps, 0), 2)
    return div(totals, astype(sub(stops, starts), x._spec.dtype))
