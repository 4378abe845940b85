"""A jitted `forward` keeps its signature."""

from typing import assert_type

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
