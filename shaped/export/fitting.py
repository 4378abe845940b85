"""Finding how Python worked out a size, such as that of an `arange`, from other sizes.

All that is known of it is its value in each run. So only simple formulas are tried, each with fewer
free constants than there are values to match, and one that the values leave in doubt is not taken.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from shaped.export.varying import Size, Varying

Formula: TypeAlias = "int | Varying | Operation"
"""A `Varying` here is one of the known sizes."""

Points: TypeAlias = list[tuple[int, int]]


class Operation(NamedTuple):
    """An ONNX op on integers."""

    op: Literal["Add", "Sub", "Mul", "Div"]
    left: Formula
    right: Formula


def exact(size: Varying, known: Sequence[Varying]) -> "Formula | None":
    """`size` in terms of the `known` sizes, without rounding. Earlier ones are preferred.

    A run in which `size` is None does not count.
    """
    for term in known:
        if all(x == y for x, y in _points(term, size)):
            return term
    for formula, value in _terms(known):
        if isinstance(value, Varying) and (line := _line(_points(value, size))):
            return _applied(formula, *line)
    return None


def rounded(size: Varying, known: Sequence[Varying]) -> "Formula | None":
    """`size` as a rounded fraction of one of the `known` sizes. It takes many runs to be sure."""
    for sign, term in itertools.product((1, -1), known):
        if stairs := _stairs([(x, sign * y) for x, y in _points(term, size)]):
            return _applied(_applied(term, *stairs), sign, 0, 1)
    return None


def _points(term: Varying, size: Varying) -> Points:
    pairs = zip(term.values, size.values, strict=True)
    return sorted({(x, y) for x, y in pairs if y is not None})


def _terms(known: Sequence[Varying]) -> Iterator[tuple[Formula, Size]]:
    """Sizes, then their products, sums and differences, each with its value."""
    for a in known:
        yield a, a
    for a, b in itertools.combinations_with_replacement(known, 2):
        yield Operation("Mul", a, b), a * b
        yield Operation("Add", a, b), a + b
        yield Operation("Sub", a, b), a - b
    for a, b, c in itertools.combinations_with_replacement(known, 3):
        yield Operation("Mul", Operation("Mul", a, b), c), a * b * c


def _line(points: Points) -> tuple[int, int, int] | None:
    """The p, q and d for which y = (p x + q) / d exactly."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    if x0 == x1:
        return None
    slope = Fraction(y1 - y0, x1 - x0)
    offset = y0 - slope * x0
    if (offset and len(points) < 3) or any(slope * x + offset != y for x, y in points):
        return None
    divisor = math.lcm(slope.denominator, offset.denominator)
    return int(slope * divisor), int(offset * divisor), divisor


def _stairs(points: Points) -> tuple[int, int, int] | None:
    """The only p, q and d for which y = (p x + q) // d. ONNX truncates, so no y may be negative."""
    heights = {y for _, y in points}
    if len(heights) < 4 or min(heights) < 0:
        return None
    found = []
    for p, d in itertools.product(range(1, 10), range(2, 65)):
        floors = [y * d - p * x for x, y in points]
        found += [(p, q, d) for q in range(max(floors), min(floors) + d) if math.gcd(p, d) == 1]
    return found[0] if len(found) == 1 else None


def _applied(x: Formula, factor: int, offset: int, divisor: int) -> Formula:
    """(factor x + offset) / divisor."""
    x = x if factor == 1 else Operation("Mul", x, factor)
    x = x if offset == 0 else Operation("Add", x, offset)
    return x if divisor == 1 else Operation("Div", x, divisor)
