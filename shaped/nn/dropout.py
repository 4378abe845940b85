"""Dropout."""

from typing import cast

from shaped.nn.module import Elementwise
from shaped.nn.typevars import D, F, S
from shaped.tensor.ops.noise import dropout, probability
from shaped.tensor.tensor import Tensor


class Dropout(Elementwise):
    """In training, zeroes each element with probability `p`, and scales the rest by 1 / (1 - p)."""

    __slots__ = ("p",)

    def __init__(self, p: float = 0.5) -> None:
        self.p = probability("Dropout", p)

    def forward(self, x: Tensor[S, F, D], /) -> Tensor[S, F, D]:
        """Outside `training()`, `x` itself."""
        return cast("Tensor[S, F, D]", dropout(x, self.p)) if self.p and self.is_stochastic else x
