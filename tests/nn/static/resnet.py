"""A ResNet basic block with downsample; widths come from a config, in a loop."""

# ruff: noqa: E741
from itertools import pairwise
from typing import Generic, TypeVar

from shaped import Cpu, Dim, Tensor, nn


class Batch(Dim): ...


class Rgb(Dim): ...


class Ch(Dim): ...


class Height(Dim): ...


class Width(Dim): ...


class Classes(Dim): ...


I = TypeVar("I", bound=Dim)
O = TypeVar("O", bound=Dim)


class BasicBlock(nn.Module, Generic[I, O]):
    def __init__(self, inp: I, out: O, stride: int) -> None:
        self.out = out
        self.body = (
            nn.Conv2d(inp, out, 3, stride=stride, padding=1, bias=False)
            >> nn.BatchNorm2d(out)
            >> nn.ReLU()
            >> nn.Conv2d(out, out, 3, padding=1, bias=False)
            >> nn.BatchNorm2d(out)
        )
        self.down = (
            nn.Conv2d(inp, out, 1, stride=stride, bias=False) >> nn.BatchNorm2d(out)
            if stride != 1 or inp != out
            else None
        )

    def forward(
        self, x: Tensor[tuple[Batch, I, Height, Width]]
    ) -> Tensor[tuple[Batch, O, Height, Width]]:
        skip = x.rename(1, type(self.out)) if self.down is None else self.down(x)
        return (self.body(x) + skip).relu()


class ResNet(nn.Module):
    def __init__(self, widths: list[int], classes: Classes) -> None:
        self.stem = (
            nn.Conv2d(Rgb(3), Ch(widths[0]), 3, padding=1)
            >> nn.BatchNorm2d(Ch(widths[0]))
            >> nn.ReLU()
        )
        self.blocks = [BasicBlock(Ch(a), Ch(b), 1 if a == b else 2) for a, b in pairwise(widths)]
        self.head = nn.Linear(Ch(widths[-1]), classes)

    def forward(self, x: Tensor[tuple[Batch, Rgb, Height, Width]]) -> Tensor[tuple[Batch, Classes]]:
        h = self.stem(x)
        for block in self.blocks:
            h = block(h)
        return self.head(h.mean(Height, Width))


print(ResNet([4, 4, 8], Classes(10))(Cpu().normal((Batch(2), Rgb(3), Height(8), Width(8)))).shape)
