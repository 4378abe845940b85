"""A GRU cell, generic in its dims, unrolled over time."""

# ruff: noqa: E741
from typing import Generic, TypeVar

import shaped
from shaped import Cpu, Dim, Tensor, nn


class Batch(Dim): ...


class Time(Dim): ...


class Feat(Dim): ...


class Hidden(Dim): ...


class Gates(Dim): ...


class Gate(Dim): ...


I = TypeVar("I", bound=Dim)
H = TypeVar("H", bound=Dim)


class GruCell(nn.Module, Generic[I, H]):
    def __init__(self, inp: I, hidden: H) -> None:
        self.hidden = hidden
        self.wx, self.wh = nn.Linear(inp, Gates(3 * hidden)), nn.Linear(hidden, Gates(3 * hidden))

    def forward(
        self, x: Tensor[tuple[Batch, I]], h: Tensor[tuple[Batch, H]]
    ) -> Tensor[tuple[Batch, H]]:
        xr, xz, xn = self.wx(x).split(Gates, into=(Gate(3), self.hidden)).unbind(1)
        hr, hz, hn = self.wh(h).split(Gates, into=(Gate(3), self.hidden)).unbind(1)
        r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        return (1 - z) * (xn + r * hn).tanh() + z * h


def unroll(cell: GruCell[I, H], xs: Tensor[tuple[Batch, Time, I]]) -> Tensor[tuple[Batch, Time, H]]:
    h = xs.device.zeros((xs.shape[0], cell.hidden), xs.dtype)
    outs = []
    for x in xs.unbind(Time):
        h = cell(x, h)
        outs.append(h)
    return shaped.stack(outs, Time).transpose(Time, Batch)


cell = GruCell(Feat(3), Hidden(5))
with cell.training():
    loss = (unroll(cell, Cpu().normal((Batch(2), Time(4), Feat(3)))) ** 2).mean()
print(loss.backward()[cell.wx.weight].shape)
