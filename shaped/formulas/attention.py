"""The row formulas of attention."""

import math

from shaped.dtypes import bool_
from shaped.formulas.formula import held
from shaped.ir.scalar import Scalar, exp, fold_max, fold_sum, where


def masked(score: Scalar, mask: Scalar) -> Scalar:
    """The score where a boolean mask is true, and else -inf. Any other mask is added."""
    return where(mask, score, -math.inf) if mask.dtype is bool_ else score + mask


def weights(score: Scalar) -> Scalar:
    """The softmax of the scores, or zeros if all are -inf: that query attends to nothing."""
    peak = held(fold_max(score))
    empty = peak == -math.inf
    e = exp(score - where(empty, 0, peak))
    return e * (1 / where(empty, 1, fold_sum(e)))
