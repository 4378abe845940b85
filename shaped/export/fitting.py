"""Finding how Python worked out a number, such as the size of an `arange`, from other sizes.

All that is known of it is its value in each run. So only simple formulas are tried, each with far
fewer free constants than there are values to match, and one that they leave in doubt is not taken.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple, TypeAlias

from shaped.export.varying import Varying

Formula: TypeAlias = "int | Varying | Operation"
"""A `Varying` here is one of the known sizes."""

_Op: TypeAlias = Literal["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"]
_Points: TypeAlias = list[tuple[int, int]]
_Term: TypeAlias = tuple[Formula, Sequence[int]]
"""A formula, and its value in each run."""

_PAIRS: dict[_Op, Callable[[int, int], int]]
_PAIRS = {"Mul": operator.mul, "Add": operator.add, "Sub": operator.sub, "Min": min, "Max": max}
_FRACTIONS = (
    *((p, d) for d in range(2, 33) for p in range(1, 10) if math.gcd(p, d) == 1),
    *((1, d) for d in range(33, 4097)),
)
"""The factors that a size may have been multiplied by, before it was rounded."""


class Operation(NamedTuple):
    """An ONNX op on integers. `Div` truncates, and `Mod` has the sign of its divisor."""

    op: _Op
    left: Formula
    right: Formula


class Ratio(NamedTuple):
    """`factor * top / bottom`, or that with the square root of each of the two."""

    factor: float
    top: Formula
    bottom: Formula
    roots: bool


def exact(size: Varying, known: Sequence[Varying]) -> "Formula | None":
    """`size` in terms of the `known` sizes, without rounding. Earlier ones are preferred.

    A run in which `size` is None does not count.
    """
    for term in known:
        if all(y is None or x == y for x, y in zip(term.values, size.values, strict=True)):
            return term
    for formula, values in _terms(known):
        if line := _line(_points(values, size)):
            return _applied(formula, *line)
    return None


def rounded(size: Varying, known: Sequence[Varying]) -> "Formula | None":
    """`size` as a quotient or remainder of a `known` size, or one that is clipped.

    It takes many runs to be sure. Two formulas may both be right only if every size was run.
    """
    is_proof = len(size.dims) == 1 and size.dims[0] in size.probes.exhausted
    for family, term in itertools.product((_clipped, _quotients, _remainders), known):
        points = _points(term.values, size)
        if len(dict(points)) == len(points):
            found = list(itertools.islice(family(term, points), 2))
            if len(found) == 1 or (found and is_proof):
                return found[0]
    return None


def real(number: Varying, known: Sequence[Varying]) -> Ratio | None:
    """A float, such as `1 / sqrt(n)` or `old / new`, in terms of the `known` sizes."""
    one: _Term = 1, [1] * len(number.values)
    plain: list[_Term] = [(x, x.values) for x in known]
    less: list[_Term] = [(Operation("Sub", x, 1), [n - 1 for n in x.values]) for x in known]
    gaps: list[_Term] = [(Operation("Max", x, 1), [max(n, 1) for n in xs]) for x, xs in less]
    pairs = itertools.chain(
        itertools.product([one, *plain, *less], [one, *plain, *gaps]),
        (pair for term in _terms(known) for pair in ((term, one), (one, term))),
    )
    for ((top, above), (bottom, below)), roots in ((x, r) for x in pairs for r in (False, True)):
        if factor := _factor(number.values, above, below, roots):
            return Ratio(factor, top, bottom, roots)
    return None


def _factor(ys: Sequence[float], above: Sequence[int], below: Sequence[int], roots: bool) -> float:
    """What each quotient must be multiplied by, or 0 if that is not the same for all."""
    factor = 0.0
    for y, top, bottom in zip(ys, above, below, strict=True):
        if top < 0 or bottom <= 0:
            return 0
        x = math.sqrt(top / bottom) if roots else top / bottom
        factor = factor or (x and y / x)
        if not math.isclose(factor * x, y, rel_tol=1e-14) or (x and not y):
            return 0
    return factor


def _points(values: Sequence[int], size: Varying) -> _Points:
    return sorted({(x, y) for x, y in zip(values, size.values, strict=True) if y is not None})


def _terms(known: Sequence[Varying]) -> Iterator[_Term]:
    """Sizes, then what two of them give, then the products of three."""
    for a in known:
        yield a, a.values
    for op, function in _PAIRS.items():
        for a, b in itertools.combinations_with_replacement(known, 2):
            yield Operation(op, a, b), [*map(function, a.values, b.values)]
    for a, b, c in itertools.combinations_with_replacement(known[:12], 3):
        products = map(math.prod, zip(a.values, b.values, c.values, strict=True))
        yield Operation("Mul", Operation("Mul", a, b), c), [*products]


def _line(points: _Points) -> tuple[int, int, int] | None:
    """The p, q and d for which y = (p x + q) / d exactly."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    if x0 == x1 or any((y - y0) * (x1 - x0) != (y1 - y0) * (x - x0) for x, y in points):
        return None
    slope = Fraction(y1 - y0, x1 - x0)
    offset = y0 - slope * x0
    if offset and len(points) < 3:
        return None
    divisor = math.lcm(slope.denominator, offset.denominator)
    return int(slope * divisor), int(offset * divisor), divisor


def _clipped(x: Varying, points: _Points) -> Iterator[Formula]:
    """y = min(max(±x + q, low), high)."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    for sign in 1, -1:
        for q in {y - sign * n for n, y in points}:
            if all(min(max(sign * n + q, low), high) == y for n, y in points):
                reached = [sign * n + q for n, _ in points]
                line = _applied(x, sign, q, 1)
                line = Operation("Max", line, low) if min(reached) < low else line
                yield Operation("Min", line, high) if max(reached) > high else line


def _quotients(x: Varying, points: _Points) -> Iterator[Formula]:
    """y = c ((p x + q) // d). ONNX truncates, so no quotient may be negative."""
    scale = math.gcd(*(y for _, y in points))
    for c in scale, -scale:
        heights = [(n, y // c) for n, y in points]
        (x0, y0), (x1, y1) = heights[0], heights[-1]
        for p, d in _FRACTIONS if y0 >= 0 else ():
            if abs((y1 - y0) * d - p * (x1 - x0)) < d:
                floors = [y * d - p * n for n, y in heights]
                for q in range(max(floors), min(floors) + d):
                    yield _applied(_applied(x, p, q, d), c, 0, 1)


def _remainders(x: Varying, points: _Points) -> Iterator[Formula]:
    """y = (±x + q) % m + low."""
    low = min(y for _, y in points)
    modulus, (x0, y0) = max(y for _, y in points) - low + 1, points[0]
    for sign in (1, -1) if modulus > 2 else (1,):
        q = (y0 - low - sign * x0) % modulus
        if all((sign * n + q) % modulus + low == y for n, y in points):
            yield _applied(Operation("Mod", _applied(x, sign, q, 1), modulus), 1, low, 1)


def _applied(x: Formula, factor: int, offset: int, divisor: int) -> Formula:
    """(factor x + offset) / divisor."""
    x = x if factor == 1 else Operation("Mul", x, factor)
    x = x if offset == 0 else Operation("Add", x, offset)
    return x if divisor == 1 else Operation("Div", x, divisor)
