"""The elementary functions, as modules that hold nothing."""

from shaped.nn.of_method import OfMethod

__all__ = [
    "Abs",
    "Acos",
    "Asin",
    "Atan",
    "Ceil",
    "Cos",
    "Erf",
    "Exp",
    "Expm1",
    "Floor",
    "Ln",
    "Log1p",
    "Reciprocal",
    "Round",
    "Rsqrt",
    "Sign",
    "Sin",
    "Sqrt",
    "Square",
    "Tan",
]


class Abs(OfMethod, op="abs"):
    """|x|."""

    __slots__ = ()


class Sign(OfMethod, op="sign"):
    """-1, 0 or 1."""

    __slots__ = ()


class Square(OfMethod, op="square"):
    """x²."""

    __slots__ = ()


class Sqrt(OfMethod, op="sqrt"):
    """The square root."""

    __slots__ = ()


class Rsqrt(OfMethod, op="rsqrt"):
    """1 / √x."""

    __slots__ = ()


class Reciprocal(OfMethod, op="reciprocal"):
    """1 / x."""

    __slots__ = ()


class Exp(OfMethod, op="exp"):
    """e^x."""

    __slots__ = ()


class Expm1(OfMethod, op="expm1"):
    """e^x - 1."""

    __slots__ = ()


class Ln(OfMethod, op="ln"):
    """The natural logarithm."""

    __slots__ = ()


class Log1p(OfMethod, op="log1p"):
    """log(1 + x)."""

    __slots__ = ()


class Erf(OfMethod, op="erf"):
    """The error function."""

    __slots__ = ()


class Sin(OfMethod, op="sin"):
    """The sine."""

    __slots__ = ()


class Cos(OfMethod, op="cos"):
    """The cosine."""

    __slots__ = ()


class Tan(OfMethod, op="tan"):
    """The tangent."""

    __slots__ = ()


class Asin(OfMethod, op="asin"):
    """The inverse sine."""

    __slots__ = ()


class Acos(OfMethod, op="acos"):
    """The inverse cosine."""

    __slots__ = ()


class Atan(OfMethod, op="atan"):
    """The inverse tangent."""

    __slots__ = ()


class Ceil(OfMethod, op="ceil"):
    """x, rounded up."""

    __slots__ = ()


class Floor(OfMethod, op="floor"):
    """x, rounded down."""

    __slots__ = ()


class Round(OfMethod, op="round"):
    """The nearest whole number; ties go to even."""

    __slots__ = ()
