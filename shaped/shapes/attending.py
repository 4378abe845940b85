"""The rule for attention's operands."""

from shaped import dims
from shaped.dims import Shape, describe
from shaped.errors import ShapeError
from shaped.shapes import matching


def attention(op: str, q: Shape, k: Shape, v: Shape, mask: Shape | None = None) -> Shape:
    """The shape of the result. The leading axes of `k` and `v`, and the mask, may stretch."""
    given = f"q is {describe(q)}, k is {describe(k)} and v is {describe(v)}"
    if min(len(q), len(k), len(v)) < 2:
        raise ShapeError(op, f"each operand needs an axis of positions and of features: {given}")
    if dims.unify(q[-1], k[-1]) is None:
        raise ShapeError(op, f"the last axes of q and k differ: {given}", q, k)
    keys = dims.unify(k[-2], v[-2])
    if keys is None:
        raise ShapeError(op, f"k and v differ in their positions: {given}", k, v)
    try:
        lead = matching.stretch(op, v[:-2], matching.stretch(op, k[:-2], q[:-2]))
    except ShapeError:
        raise ShapeError(op, f"batch dims differ: {given}", q, k, v) from None
    scores = (*lead, q[-2], keys)
    try:
        matching.stretch(op, mask or (), scores)
    except ShapeError:
        problem = f"the mask {describe(mask or ())} does not fit the scores {describe(scores)}"
        advice = "Only One stretches: add axes with unsqueeze."
        raise ShapeError(op, f"{problem}. {advice}", mask or (), scores) from None
    return (*lead, q[-2], v[-1])
