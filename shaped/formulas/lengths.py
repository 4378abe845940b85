"""A row's length as a vector, and its direction."""

from shaped.formulas.rows import root
from shaped.ir.scalar import Scalar, fold_sum, maximum


def norm(x: Scalar) -> Scalar:
    """√Σ x²."""
    return root(fold_sum(x * x))


def normalize(x: Scalar, eps: Scalar) -> Scalar:
    """x over the row's norm, or over `eps` if that is larger."""
    return x * (1 / maximum(norm(x), eps))
