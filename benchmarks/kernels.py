"""Depthwise convolution and `topk` against PyTorch: `python -m benchmarks.kernels`."""

import numpy as np
import torch

import shaped
from benchmarks.harness import duration, print_table, race, thread_count

DEPTHWISE = [
    # Batch, channels, side, kernel, stride: layers of MobileNetV2, EfficientNet and ConvNeXt.
    (8, 32, 112, 3, 1),
    (8, 96, 112, 3, 2),
    (8, 192, 28, 3, 1),
    (8, 480, 14, 5, 1),
    (8, 960, 7, 3, 1),
    (8, 96, 56, 7, 1),
]
TOPK = [(1, 50257, 50), (32, 50257, 50), (256, 1000, 5), (4096, 64, 8), (1, 100_000, 100_000)]


def row(name, ours, *theirs):
    """PyTorch counts at the fastest of its variants."""
    for variant in theirs:
        for a, b in zip(ours(), variant(), strict=True):
            expected = b.detach().numpy()
            np.testing.assert_allclose(a.numpy(), expected, atol=1e-4 * np.abs(expected).max())
    mine, *others = race(dict(enumerate((ours, *theirs))), rounds=7, turn=0.03).values()
    return name, duration(mine), *map(duration, others), f"{min(others) / mine:.2f}x"


def depthwise(dev, batch, channels, side, kernel, stride):
    settings = {"stride": stride, "padding": kernel // 2, "groups": channels}
    x, w = dev.normal((batch, channels, side, side)), dev.normal((channels, 1, kernel, kernel))

    def forward():
        return [x.conv2d(w, **settings)]

    g = dev.normal(forward()[0].shape)

    def both():
        grads = (x.trace().conv2d(w.trace(), **settings) * g).sum().backward()
        return grads[x], grads[w]

    def in_format(memory_format):
        a, b, c = (torch.tensor(t.numpy()).to(memory_format=memory_format) for t in (x, w, g))
        traced = [t.detach().requires_grad_() for t in (a, b)]
        return (
            lambda: [torch.conv2d(a, b, **settings)],
            lambda: torch.autograd.grad((torch.conv2d(*traced, **settings) * c).sum(), traced),
        )

    theirs = zip(*map(in_format, (torch.contiguous_format, torch.channels_last)), strict=True)
    name = f"{batch} x {channels} x {side}², {kernel} x {kernel}, stride {stride}"
    for suffix, ours, variants in zip(
        ("", ", with gradients"), (forward, both), theirs, strict=True
    ):
        yield row(name + suffix, ours, *variants)


def topk(dev, rows, length, k):
    x = dev.normal((rows, length))
    theirs = torch.tensor(x.numpy())
    return row(f"{k} of {rows} x {length}", lambda: x.topk(k)[:1], lambda: theirs.topk(k)[:1])


def main():
    threads = thread_count()
    torch.set_num_threads(threads)
    dev = shaped.Cpu(threads=threads)
    print_table(
        (f"Depthwise, {threads} threads", "shaped", "PyTorch", "in channels_last", "Speed-up"),
        (line for case in DEPTHWISE for line in depthwise(dev, *case)),
    )
    print_table(
        (f"topk, {threads} threads", "shaped", "PyTorch", "Speed-up"),
        (topk(dev, *case) for case in TOPK),
    )


if __name__ == "__main__":
    main()
