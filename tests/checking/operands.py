"""The dims, variables and tensors that these tests share."""

from typing import (
    Any,
    TypeVar,
    TypeVarTuple,
)

from shaped import (
    Cpu,
    Device,
    Dim,
    Floating,
    Tensor,
    checked,
    f32,
)
from shaped.backends.numpy import NumpyBackend


class Batch(Dim): ...


class Seq(Dim): ...


class Hidden(Dim): ...


class Elsewhere(Device["Elsewhere"]): ...


A, B, D, S = TypeVar("A"), TypeVar("B"), TypeVar("D"), TypeVar("S")
F = TypeVar("F", bound=Floating)
R = TypeVarTuple("R")
Rows = Tensor[tuple[Batch, Hidden]]
CPU, ELSEWHERE = Cpu(native=False), Elsewhere(NumpyBackend(None))


def t(*shape, dtype=f32, device=CPU):
    return device.zeros(shape, dtype)


def taking(*hints, result=Any, **options):
    """A checked function of `a`, `b` and `c`, which returns its keyword argument `gives`."""

    def f(a=None, b=None, c=None, *, gives=None):
        return gives

    f.__annotations__ = {**dict(zip("abc", hints, strict=False)), "return": result}
    return checked(f, **options)


GOOD, BAD = t(Batch(2), Hidden(3)), t(Batch(2), Seq(3))
