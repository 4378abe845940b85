"""Products of the elements along axes.

No primitive folds by multiplying, so these take log2(n) rounds of `mul`. Nothing is divided or goes
through a logarithm, so zeros need no care, in the product or in a gradient of any order.
"""

import math

from shaped import dtypes
from shaped.dtypes import Number
from shaped.shapes.axes import Axis, find, find_all, reduced
from shaped.tensor.ops.arithmetic import mul
from shaped.tensor.ops.conversion import astype
from shaped.tensor.ops.padding import pad
from shaped.tensor.ops.reductions import Axes, given_axes
from shaped.tensor.ops.slicing import chunk, narrow
from shaped.tensor.ops.views import permute, regrouped
from shaped.tensor.value import Value, spec_of


def prod(x: Value, /, axis: Axes = None, *axes: Axis, keepdims: bool = False) -> Value:
    """The product, which is 1 for no elements. Integers keep their dtype, and wrap around."""
    wide, shape = _widened("prod", x), x._spec.shape
    every = range(len(shape))
    folded = sorted(find_all("prod", shape, given_axes("prod", axis, axes) or every))
    result = reduced(shape, folded, keepdims)
    count = math.prod(shape[i] for i in folded)
    order = *folded, *(i for i in every if i not in folded)
    factors = regrouped(permute(wide, *order), (count, math.prod(result)))
    rounds = max(count - 1, 0).bit_length()
    factors = pad(factors, (0, 2**rounds - count), value=1, axis=0)
    for _ in range(rounds):
        factors = mul(*chunk(factors, 2))
    return astype(regrouped(factors, result), x._spec.dtype)


def cumprod(
    x: Value, /, axis: Axis = -1, *, exclusive: bool = False, reverse: bool = False
) -> Value:
    """Running products, in the four modes of `cumsum`."""
    products, shape = _widened("cumprod", x), x._spec.shape
    at = find("cumprod", shape, axis)

    def earlier(values: Value, places: int) -> Value:
        """For each element, the one that came so many places before it, or else 1."""
        padded = pad(values, (0, places) if reverse else (places, 0), value=1, axis=at)
        return narrow(padded, at, places if reverse else 0, shape[at])

    if exclusive:
        products = earlier(products, 1)
    for done in range(max(shape[at] - 1, 0).bit_length()):
        products = mul(products, earlier(products, 2**done))
    return astype(products, x._spec.dtype)


def _widened(op: str, x: Value) -> Value:
    """`x` in the dtype that it computes in, so that a half type is rounded only once."""
    dtype = spec_of(op, x).dtype
    dtypes.require(op, dtype, Number)
    return astype(x, dtypes.compute_type(dtype))
