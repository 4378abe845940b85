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

Formula: TypeAlias = "int | Varying | Operation | Scaled"
"""A `Varying` here is one of the known sizes."""

_Op: TypeAlias = Literal["Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"]
_Points: TypeAlias = list[tuple[int, int]]
_Term: TypeAlias = tuple[Formula, Sequence[int]]
"""A formula, and its value in each run."""
_Family: TypeAlias = Callable[[Formula, _Points], Iterator[Formula]]
"""Gives each formula of some kind in x that goes through all the points."""

_PAIRS: dict[_Op, Callable[[int, int], int]]
_PAIRS = {"Mul": operator.mul, "Add": operator.add, "Sub": operator.sub, "Min": min, "Max": max}
_FINEST = 2**16
"""The largest denominator that a float is taken to have."""
_MIXED = 12
"""How many of the known sizes take part in the costlier searches."""
_FRACTIONS = (
    *((p, d) for d in range(2, 33) for p in range(1, 10) if math.gcd(p, d) == 1),
    *((p, d) for d in (2, 4, 5, 10) for p in range(10, 4 * d) if math.gcd(p, d) == 1),
    *((1, d) for d in range(33, 4097)),
)
"""The factors that a size may have been multiplied by, before it was rounded."""


class Operation(NamedTuple):
    """An ONNX op on integers. `Div` truncates, and `Mod` has the sign of its divisor."""

    op: _Op
    left: Formula
    right: Formula


class Scaled(NamedTuple):
    """`int(size * factor)` in f64, for a factor such as 0.7, which is not quite its fraction."""

    size: Formula
    factor: float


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
    families: tuple[_Family, ...] = _clipped, _quotients, _remainders, _scaled
    for terms in _singles(known), _pairs(known[:_MIXED]):
        for family, (term, values) in itertools.product(families, terms):
            points = _points(values, size)
            if len(dict(points)) == len(points):
                found = list(itertools.islice(family(term, points), 2))
                if len(found) == 1 or (found and is_proof):
                    return found[0]
    return None


def real(number: Varying, known: Sequence[Varying]) -> Ratio | None:
    """A float, such as `1 / sqrt(n)` or `old / new`, in terms of the `known` sizes."""
    one: _Term = 1, [1] * len(number.values)
    plain = _singles(known)
    less: list[_Term] = [(Operation("Sub", x, 1), [n - 1 for n in x.values]) for x in known]
    gaps: list[_Term] = [(Operation("Max", x, 1), [max(n, 1) for n in xs]) for x, xs in less]
    pairs = itertools.chain(
        itertools.product([one, *plain, *less], [one, *plain, *gaps]),
        (pair for term in _terms(known) for pair in ((term, one), (one, term))),
    )
    for ((top, above), (bottom, below)), roots in ((x, r) for x in pairs for r in (False, True)):
        if factor := _factor(number.values, above, below, roots):
            return Ratio(factor, top, bottom, roots)
    return _by_a_whole_number(number)


def _by_a_whole_number(number: Varying) -> Ratio | None:
    """A multiple of a whole number, of its root or of their inverses. It is yet to be fitted."""
    for roots, inverse in itertools.product((False, True), repeat=2):
        if not all(math.isfinite(y) and (y or not inverse) for y in number.values):
            continue
        powers = [Fraction(y) ** ((1 + roots) * (-1 if inverse else 1)) for y in number.values]
        unit = math.lcm(*(x.limit_denominator(_FINEST).denominator for x in powers))
        whole = [round(x * unit) for x in powers]
        if unit > _FINEST or max(map(abs, whole)) >= 2**53 or len(set(whole)) < 2:
            continue
        ones, size = [1] * len(whole), Varying(number.probes, whole)
        if factor := _factor(number.values, *((ones, whole) if inverse else (whole, ones)), roots):
            return Ratio(factor, 1, size, roots) if inverse else Ratio(factor, size, 1, roots)
    return None


def _factor(ys: Sequence[float], above: Sequence[int], below: Sequence[int], roots: bool) -> float:
    """What each quotient must be multiplied by, or 0 if that is not the same for all."""
    factor = 0.0
    for y, top, bottom in zip(ys, above, below, strict=True):
        if (roots and top < 0) or bottom <= 0:
            return 0
        x = math.sqrt(top / bottom) if roots else top / bottom
        factor = factor or (x and y / x)
        if not math.isclose(factor * x, y, rel_tol=1e-14) or (x and not y):
            return 0
    return factor


def _points(values: Sequence[int], size: Varying) -> _Points:
    return sorted({(x, y) for x, y in zip(values, size.values, strict=True) if y is not None})


def _singles(known: Sequence[Varying]) -> list[_Term]:
    return [(a, a.values) for a in known]


def _pairs(known: Sequence[Varying]) -> Iterator[_Term]:
    for op, function in _PAIRS.items():
        for a, b in itertools.combinations_with_replacement(known, 2):
            yield Operation(op, a, b), [*map(function, a.values, b.values)]
    for a, b in itertools.combinations(known, 2):
        distances = map(abs, map(operator.sub, a.values, b.values))
        yield Operation("Sub", Operation("Max", a, b), Operation("Min", a, b)), [*distances]


def _terms(known: Sequence[Varying]) -> Iterator[_Term]:
    """Sizes, then what two of them give, then the products of three."""
    yield from _singles(known)
    yield from _pairs(known)
    for a, b, c in itertools.combinations_with_replacement(known[:_MIXED], 3):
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


def _clipped(x: Formula, points: _Points) -> Iterator[Formula]:
    """y = min(max(f(x), low), high), where f is a line or a quotient."""
    low, high = min(y for _, y in points), max(y for _, y in points)
    inside = [(n, y) for n, y in points if low < y < high]
    if len({y for _, y in inside}) < 3:  # Too few to tell the slope, so it is taken for ±1.
        steps = [_Steps(p, q, 1) for p in (1, -1) for q in {y - p * n for n, y in points}]
    else:
        steps = [_Steps(*line)] if (line := _line(inside)) else [*_stairs(inside)]
    for f in steps:
        if all(min(max(f.at(n), low), high) == y for n, y in points):
            reached = [f.at(n) for n, _ in points]
            formula = Operation("Max", f.of(x), low) if min(reached) < low else f.of(x)
            yield Operation("Min", formula, high) if max(reached) > high else formula


def _quotients(x: Formula, points: _Points) -> Iterator[Formula]:
    return (f.of(x) for f in _stairs(points))


class _Steps(NamedTuple):
    """y = c ((p x + q) / d) + e, with ONNX's division, which truncates."""

    p: int
    q: int
    d: int
    c: int = 1
    e: int = 0

    def at(self, x: int) -> int:
        top = self.p * x + self.q
        return self.c * (abs(top) // self.d) * (-1 if top < 0 else 1) + self.e

    def of(self, x: Formula) -> Formula:
        return _applied(_applied(x, self.p, self.q, self.d), self.c, self.e, 1)


def _stairs(points: _Points) -> Iterator[_Steps]:
    """`e` keeps every quotient from being negative, where truncating would not be flooring."""
    (x0, y0), (x1, y1) = points[0], points[-1]
    if y0 == y1:
        return
    c = math.gcd(*(y - y0 for _, y in points)) * (1 if y1 > y0 else -1)
    e = y0 if y0 % c or y0 // c < 0 else 0
    for p, d in _FRACTIONS:
        if abs((y1 - y0) // c * d - p * (x1 - x0)) < d:
            floors = [(y - e) // c * d - p * n for n, y in points]
            yield from (_Steps(p, q, d, c, e) for q in range(max(floors), min(floors) + d))


def _scaled(x: Formula, points: _Points) -> Iterator[Formula]:
    """y = int(x * (k / 100)), if some point shows that k / 100 was rounded to a float first."""
    x1, y1 = points[-1]
    for k in range(100 * y1 // x1, 100 * (y1 + 1) // x1 + 1) if x1 > 0 <= points[0][0] else ():
        is_rounded = any(n * k // 100 != y for n, y in points)
        if k > 0 and is_rounded and all(int(n * (k / 100)) == y for n, y in points):
            yield Scaled(x, k / 100)


def _remainders(x: Formula, points: _Points) -> Iterator[Formula]:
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
