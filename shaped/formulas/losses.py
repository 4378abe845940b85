"""Losses. Those over classes are row formulas, with the class axis folded."""

from shaped.formulas.rows import centred, mean
from shaped.ir.scalar import Scalar, checked, counter, exp, fold_sum, log, where


def cross_entropy(
    x: Scalar, label: Scalar, ignored: Scalar, smoothing: Scalar | None = None
) -> Scalar:
    """-log softmax(x)[label], blended by `smoothing` with its mean over the classes."""
    z, skip = centred(x), label == ignored
    expected = fold_sum(where(counter() == checked(where(skip, 0, label)), z, 0))
    if smoothing is not None:
        expected = (1 - smoothing) * expected + smoothing * mean(z)
    return where(skip, 0, log(fold_sum(exp(z))) - expected)


def labelled_mean(loss: Scalar, label: Scalar, ignored: Scalar) -> Scalar:
    """The mean of the losses whose label is not ignored."""
    return fold_sum(loss) / fold_sum((label != ignored).astype(label.dtype)).astype(loss.dtype)


def squared_error(prediction: Scalar, target: Scalar) -> Scalar:
    """(prediction - target)²."""
    return (prediction - target) ** 2
