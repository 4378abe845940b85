"""Ops that apply random numbers to a tensor."""

from shaped import dtypes
from shaped.dtypes import Floating, f64, i64
from shaped.formulas import random
from shaped.ir.layout import dense_strides
from shaped.ir.scalar import element, number
from shaped.tensor import generator
from shaped.tensor.dispatch import apply
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.sweep import Sweep, per_point, suffix
from shaped.tensor.value import Value, spec_of


def dropout(x: Value, /, p: float = 0.5) -> Value:
    """Zero each element with probability `p`, and scale the others by 1 / (1 - p).

    It always drops: `nn.Dropout` is the form that does so only in training. No mask is stored,
    since the gradient draws the same one again.
    """
    p = probability("dropout", p)
    state = generator.draw(spec_of("dropout", x).layout.elements)
    return apply(_dropout(), (x,), (state, p))


def probability(op: str, p: float) -> float:
    """`p`, if it lies in [0, 1]."""
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: a probability lies between 0 and 1, and {p} does not")
    return float(p)


@operation
def _dropout(specs: Specs) -> Plan:
    (x,) = specs
    dtypes.require("dropout", x.dtype, Floating)
    value = random.dropout(element(0, x.dtype), number(0, i64), number(1, x.dtype))
    return Sweep(
        "dropout",
        x.shape,
        places=(suffix(x.shape, x.shape),),
        outputs=(per_point(value, x.dtype, x.shape),),
        counters=(dense_strides(x.shape),),
        numbers=(i64, f64),
    ).plan(specs)
