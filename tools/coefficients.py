"""Fits the polynomials of the native backend's transcendental functions.

python -m tools.coefficients          # writes shaped/backends/llvm/math/coefficients.py
python -m tools.coefficients --check  # or fails if that is stale
"""

import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import mpmath as mp  # type: ignore[import-untyped]
import numpy as np

Real: TypeAlias = Any

TARGET = Path(__file__).parent.parent / "shaped/backends/llvm/math/coefficients.py"
TYPES = {"float": np.float32, "double": np.float64}
POINTS = 400
ERFC_PIVOT = 2.5


class Fit(NamedTuple):
    """A polynomial P, as `form` uses it."""

    form: str
    point: Callable[[Real], tuple[Real, Real, Real]]
    """At x: P's argument, its ideal value, and the result's relative error per unit of P's."""
    span: tuple[float, float]
    degrees: tuple[int, int]
    """For f32 and for f64."""
    wide_span: tuple[float, float] | None = None
    """The span in f64, if that is larger."""


def _exp(x: Real) -> tuple[Real, Real, Real]:
    return x, (mp.expm1(x) - x) / x**2, x**2 / mp.expm1(x)


def _log(s: Real) -> tuple[Real, Real, Real]:
    return s**2, 2 * (mp.atanh(s) - s) / s**3, s**3 / (2 * mp.atanh(s))


def _erf(x: Real) -> tuple[Real, Real, Real]:
    return x, mp.log(mp.erfc(x)) / x, x * mp.erfc(x) / mp.erf(x)


def _erfc(q: Real) -> tuple[Real, Real, Real]:
    x = ERFC_PIVOT * (1 + q) / (1 - q)
    ideal = mp.erfc(x) * mp.exp(x**2) * (x + ERFC_PIVOT)
    return q, ideal, 1 / ideal


def _cos(x: Real) -> tuple[Real, Real, Real]:
    return x**2, (mp.cos(x) - 1) / x**2, x**2 / mp.cos(x)


def _odd(function: Callable[[Real], Real]) -> Callable[[Real], tuple[Real, Real, Real]]:
    return lambda x: (x**2, (function(x) - x) / x**3, x**3 / function(x))


FITS = {
    "EXP": Fit("e^x = 1 + x + x² P(x)", _exp, (-0.3467, 0.3467), (4, 9)),
    "LOG": Fit("log((1 + s) / (1 - s)) = 2s + s³ P(s²)", _log, (0, 0.2), (2, 7)),
    "ERF": Fit("erf(x) = 1 - exp(x P(x))", _erf, (0, 4), (8, 22), (0, 6)),
    "ERFC": Fit(
        "erfc(x) = exp(-x²) P((x - c) / (x + c)) / (x + c), where c is ERFC_PIVOT",
        _erfc,
        (-1, 0.61),
        (8, 22),
        (-1, 0.84),
    ),
    "SIN": Fit("sin(x) = x + x³ P(x²)", _odd(mp.sin), (0, 0.795), (2, 5)),
    "COS": Fit("cos(x) = 1 + x² P(x²)", _cos, (0, 0.795), (3, 6)),
    "ASIN": Fit("asin(x) = x + x³ P(x²)", _odd(mp.asin), (0, 0.5), (4, 11)),
    "ATAN": Fit("atan(x) = x + x³ P(x²)", _odd(mp.atan), (0, 1), (7, 18)),
}


def minimax(points: list[tuple[Real, Real, Real]], degree: int) -> tuple[list[Real], Real]:
    """The coefficients with the least worst error, and that error, by the Remez exchange."""
    count = degree + 2
    chosen = [(2 * i + 1) * len(points) // (2 * count) for i in range(count)]
    while True:
        rows = [
            [*(points[i][0] ** power for power in range(degree + 1)), (-1) ** k / abs(points[i][2])]
            for k, i in enumerate(chosen)
        ]
        *coefficients, level = mp.lu_solve(rows, [points[i][1] for i in chosen])
        errors = [(y - mp.polyval(coefficients[::-1], x)) * abs(w) for x, y, w in points]
        worst = max(map(abs, errors))
        if worst <= 1.001 * abs(level):
            return coefficients, worst
        runs = itertools.groupby(range(len(points)), lambda i: errors[i] > 0)  # noqa: B023
        chosen = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
        while len(chosen) > count:
            chosen.pop(0 if abs(errors[chosen[0]]) < abs(errors[chosen[-1]]) else -1)


def _entry(element: str, values: list[Real], note: str = "") -> Iterator[str]:
    numbers = " ".join(f"{TYPES[element](value)!s}," for value in values)
    yield f'    "{element}": ({note}'
    yield textwrap.fill(numbers, 100, initial_indent=" " * 8, subsequent_indent=" " * 8)
    yield "    ),"


def _polynomial(name: str, fit: Fit) -> Iterator[str]:
    yield f"{name} = {{"
    spans = fit.span, fit.wide_span or fit.span
    for element, degree, (low, high) in zip(TYPES, fit.degrees, spans, strict=True):
        # Chebyshev's nodes, which crowd towards the ends as the error's peaks do.
        shares = ((1 - mp.cospi(mp.mpf(2 * i + 1) / (2 * POINTS))) / 2 for i in range(POINTS))
        coefficients, error = minimax([fit.point(low + (high - low) * t) for t in shares], degree)
        yield from _entry(element, coefficients, f"  # {float(error):.1e} on [{low}, {high}]")
    yield f'}}\n"""{fit.form}."""\n'


def _in_parts(name: str, meaning: str, value: Real, first_bits: float, count: int) -> Iterator[str]:
    """`value` as a sum of floats. The first uses only the share `first_bits` of its precision."""
    yield f"{name} = {{"
    for element, kind in TYPES.items():
        with mp.workprec(int((np.finfo(kind).nmant + 1) * first_bits)):
            parts = [+value]
        while len(parts) < count:
            parts.append(mp.mpf(float(kind(value - sum(parts)))))
        yield from _entry(element, parts)
    yield f'}}\n"""{meaning}."""\n'


@mp.workdps(80)  # type: ignore[untyped-decorator]
def source() -> str:
    """The text of the generated module."""
    lines = [
        "# Generated by `python -m tools.coefficients`. Do not edit.",
        '"""Minimax polynomials, lowest power first, with their relative errors before rounding."""',
        "\n# fmt: off",
        f"ERFC_PIVOT = {ERFC_PIVOT}\n",
        *(line for name, fit in FITS.items() for line in _polynomial(name, fit)),
        *_in_parts("LOG_2", "log 2, in a short part and the rest", mp.log(2), 0.6, 2),
        *_in_parts("HALF_PI", "π / 2, in three parts", mp.pi / 2, 1, 3),
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    if "--check" not in sys.argv:
        TARGET.write_text(source(), encoding="utf-8")
    elif TARGET.read_text(encoding="utf-8") != source():
        sys.exit(f"{TARGET.name} is stale. Run: python -m tools.coefficients")
