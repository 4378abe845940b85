"""Optimizer updates: from a parameter, its gradient and its state, to the new ones."""

from shaped.ir.scalar import Scalar, sqrt, where


def _decayed(g: Scalar, p: Scalar, decay: Scalar) -> Scalar:
    """The gradient with that of an L2 penalty. With no penalty, an infinite `p` does no harm."""
    return where(decay == 0, g, g + decay * p)


def sgd(p: Scalar, g: Scalar, lr: Scalar, decay: Scalar) -> tuple[Scalar]:
    """Plain gradient descent."""
    return (p - lr * _decayed(g, p, decay),)


def momentum(
    p: Scalar,
    g: Scalar,
    velocity: Scalar,
    lr: Scalar,
    decay: Scalar,
    keep: Scalar,
    take: Scalar,
    nesterov: Scalar,
) -> tuple[Scalar, Scalar]:
    """Gradient descent along a velocity, which keeps part of itself and takes part of `g`."""
    g = _decayed(g, p, decay)
    velocity = keep * velocity + take * g
    return p - lr * where(nesterov != 0, g + keep * velocity, velocity), velocity


def adam(
    p: Scalar,
    g: Scalar,
    mean: Scalar,
    square: Scalar,
    step_size: Scalar,
    decay: Scalar,
    shrink: Scalar,
    mean_rate: Scalar,
    square_rate: Scalar,
    unbias: Scalar,
    eps: Scalar,
) -> tuple[Scalar, Scalar, Scalar]:
    """Adam. `decay` is its L2 penalty, and `shrink` is AdamW's factor on the parameter.

    The rates are 1 - β. `step_size` and `unbias` carry the bias corrections of the two moments.
    """
    g = _decayed(g, p, decay)
    mean = (1 - mean_rate) * mean + mean_rate * g
    square = (1 - square_rate) * square + square_rate * g * g
    return p * shrink - step_size * mean / (sqrt(square) * unbias + eps), mean, square
