"""A jitted `forward` keeps its signature."""

from typing import TypeVar, assert_type

import shaped
from shaped import Cpu, Dim, Tensor, nn


class Batch(Dim): ...


class Feat(Dim): ...


class Model(nn.Module):
    @shaped.jit
    def forward(self, x: Tensor[tuple[Batch, Feat]]) -> Tensor[tuple[Batch]]:
        return x.sum(Feat)


model, x = Model(), Cpu().ones((Batch(2), Feat(3)))
assert_type(model(x), Tensor[tuple[Batch]])
assert_type(model.forward_mut(x), Tensor[tuple[Batch]])
assert_type(model.try_forward(x).unwrap(), Tensor[tuple[Batch]])
assert_type(model.forward.explain(), str)
model(x.mT)  # type: ignore

A = TypeVar("A")


class AnyBatch(nn.Module):
    @shaped.jit
    def forward(self, x: Tensor[tuple[A, Feat]], *, scale: float = 1) -> Tensor[tuple[A]]:
        return x.sum(Feat) * scale


@shaped.jit
def apply(model: Model, x: Tensor[tuple[Batch, Feat]]) -> Tensor[tuple[Batch]]:
    return model(x)


assert_type(AnyBatch()(x, scale=2), Tensor[tuple[Batch]])
assert_type(apply(model, x), Tensor[tuple[Batch]])
assert_type(shaped.jit(model.forward)(x), Tensor[tuple[Batch]])
