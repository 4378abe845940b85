"""Masked mean pooling, and a rank-generic RMS norm."""

from typing import TypeVarTuple

from shaped import Cpu, Dim, Tensor, bool_, i64


class Batch(Dim): ...


class Seq(Dim): ...


class Embed(Dim): ...


R = TypeVarTuple("R")


def padding_mask(lengths: Tensor[tuple[Batch], i64], seq: Seq) -> Tensor[tuple[Batch, Seq], bool_]:
    return lengths.broadcast_to((lengths.shape[0], seq)) > lengths.device.arange(seq)


def pool(
    x: Tensor[tuple[Batch, Seq, Embed]], keep: Tensor[tuple[Batch, Seq], bool_]
) -> Tensor[tuple[Batch, Embed]]:
    w = keep.astype(x.dtype).unsqueeze(2)
    return (w * x).sum(Seq) / w.sum(Seq).maximum(1e-9)


def rms(x: Tensor[tuple[*R, Embed]]) -> Tensor[tuple[*R, Embed]]:
    return x / ((x * x).mean(Embed, keepdims=True) + 1e-6).sqrt()


dev = Cpu()
mask = padding_mask(dev.tensor([2, 5], dtype=i64).named(Batch), Seq(5))
print(rms(pool(dev.normal((Batch(2), Seq(5), Embed(4))), mask)).shape)
