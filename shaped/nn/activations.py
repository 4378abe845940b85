"""Activations as modules. They hold nothing, and `try_forward` calls the tensor's `try_` op."""

from typing import Any, TypeVar

from shaped.dtypes import Floating
from shaped.nn.module import Elementwise
from shaped.result import Result
from shaped.tensor.tensor import Tensor

__all__ = ["FastGeLU", "ReLU", "Sigmoid", "Tanh"]

S = TypeVar("S", bound=tuple[Any, ...])
F = TypeVar("F", bound=Floating)
D = TypeVar("D")


class _Activation(Elementwise):
    """Applies the tensor method that its class statement names as `op`."""

    __slots__ = ()
    _op: str

    def __init_subclass__(cls, op: str | None = None) -> None:
        if op is not None:
            cls._op = op

    def forward(self, x: Tensor[S, F, D], /) -> Tensor[S, F, D]:
        """Apply the activation."""
        return getattr(x, self._op)()  # type: ignore[no-any-return]

    def try_forward(self, x: Tensor[S, F, D], /) -> Result[Tensor[S, F, D]]:
        """`forward`, returning a device failure as an `Err`."""
        return getattr(x, f"try_{self._op}")()  # type: ignore[no-any-return]


class ReLU(_Activation, op="relu"):
    """max(x, 0)."""

    __slots__ = ()


class FastGeLU(_Activation, op="fast_gelu"):
    """GELU in its tanh form."""

    __slots__ = ()


class Sigmoid(_Activation, op="sigmoid"):
    """1 / (1 + e^-x)."""

    __slots__ = ()


class Tanh(_Activation, op="tanh"):
    """The hyperbolic tangent."""

    __slots__ = ()
