"""Cuda beside PyTorch on the same GPU: python -m benchmarks.cuda

Each row has its target, and results are checked against each other before they are timed. With
--rehearse it runs tiny sizes on the CPU instead, which shows only that the script works.
"""

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import shaped
from benchmarks import harness, mlps, models
from shaped import bf16, f32, nn

REHEARSING = "--rehearse" in sys.argv
PLACE = "cpu" if REHEARSING else "cuda"
TYPES = {f32: (torch.float32, 1e-4), bf16: (torch.bfloat16, 3e-2)}
"""PyTorch's dtype, and how closely the results must agree."""

ACTIVATIONS = {
    "relu": torch.relu,
    "relu6": functional.relu6,
    "elu": functional.elu,
    "selu": functional.selu,
    "accurate_gelu": functional.gelu,
    "fast_gelu": functools.partial(functional.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "logsigmoid": functional.logsigmoid,
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
    "tanh": torch.tanh,
    "softplus": functional.softplus,
    "softsign": functional.softsign,
    "exp": torch.exp,
}


class Row(NamedTuple):
    name: str
    ours: Callable[[], object]
    peers: dict[str, tuple[Callable[[], object], float]]
    """Each with the speed, relative to it, that we aim for."""
    queued: int = 10
    """How many calls are made before waiting for the GPU."""


def sized(full: int, tiny: int) -> int:
    return tiny if REHEARSING else full


def both(dev: shaped.Device, shape: tuple[int, ...], dtype) -> tuple[shaped.Tensor, torch.Tensor]:
    x = dev.normal(shape, dtype)
    return x, torch.from_dlpack(x)


def compared(name: str, dtype, ours: Callable, theirs: Callable, target: float) -> Row:
    found, wanted, tolerance = torch.from_dlpack(ours()), theirs(), TYPES[dtype][1]
    scale = wanted.abs().max().item()
    torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance * scale)
    return Row(f"{name}, {dtype.__name__}", ours, {"PyTorch": (theirs, target)})


def activations(dev: shaped.Device, dtype) -> Iterator[Row]:
    x, theirs = both(dev, (sized(2**27, 64),), dtype)
    for name, peer in ACTIVATIONS.items():
        target = 2 if name == "quick_gelu" else 0.95
        row = compared(f"`{name}`, 2^27", dtype, getattr(x, name), lambda f=peer: f(theirs), target)
        if dtype is f32:
            row.peers["a device copy"] = theirs.clone, 0.9
        yield row


def rows(dev: shaped.Device, dtype) -> Iterator[Row]:
    for length in (768, 4096, 50257):
        yield from _rows(dev, dtype, sized(2**27 // length, 2), length)


def _rows(dev: shaped.Device, dtype, count: int, length: int) -> Iterator[Row]:
    (x, theirs), size = both(dev, (count, length), dtype), f"{count} x {length}"
    yield compared(f"softmax, {size}", dtype, lambda: x.softmax(1), lambda: theirs.softmax(1), 1)
    norm = nn.LayerNorm(length).to(dev).astype(dtype)
    peer = torch.nn.LayerNorm(length).to(theirs).requires_grad_(False)
    yield compared(f"layer norm, {size}", dtype, lambda: norm(x), lambda: peer(theirs), 1)
    labels = dev.arange(count) % length
    losses = (
        functools.partial(nn.cross_entropy, x, labels),
        functools.partial(functional.cross_entropy, theirs, torch.from_dlpack(labels)),
    )
    yield compared(f"cross-entropy, {size}", dtype, *losses, 1)


def products(dev: shaped.Device, dtype) -> Iterator[Row]:
    for shape in [(sized(8192, 8),) * 2, (64, *(sized(1024, 8),) * 2)]:
        x, theirs = both(dev, shape, dtype)
        name = f"`x @ x`, {' x '.join(map(str, shape))}"
        yield compared(name, dtype, lambda x=x: x @ x, lambda x=theirs: x @ x, 0.97)


def small_ops(dev: shaped.Device) -> Iterator[Row]:
    x, theirs = both(dev, (64,), f32)
    for name, op in {"x.relu()": lambda x: x.relu(), "x + x": lambda x: x + x}.items():
        calls = functools.partial(op, x), functools.partial(op, theirs)
        yield compared(f"`{name}`, 64", f32, *calls, 1 / 1.5)._replace(queued=1000)


def torch_step(model: torch.nn.Module, data: tuple, mode: str) -> Callable[[], torch.Tensor]:
    """An AdamW step on the GPU: "eager", under a CUDA "graph", or "compiled"."""
    model, graphed = copy.deepcopy(model).to(PLACE), mode == "graph" and not REHEARSING
    opt = torch.optim.AdamW(model.parameters(), lr=mlps.LR, fused=True, capturable=graphed)
    x, y = (torch.from_numpy(array).to(PLACE) for array in data)

    def loss_of(x, y):
        return functional.cross_entropy(model(x).flatten(0, -2), y.flatten())

    forward = torch.compile(loss_of) if mode == "compiled" and not REHEARSING else loss_of

    def step():
        opt.zero_grad()
        loss = forward(x, y)
        loss.backward()
        opt.step()
        return loss.detach()

    if not graphed:
        return step
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step()
    return lambda: graph.replay() or loss


def steps(dev: shaped.Device) -> Iterator[Row]:
    mlp = mlps.MLPS[1]
    ours = mlps.shaped_step(mlp.model(), mlp.data(), dev, shaped.jit)
    eager, graph = (torch_step(mlp.torch_model(), mlp.data(), x) for x in ("eager", "graph"))
    mlps.assert_same_losses({"shaped": ours, "PyTorch": eager})
    np.testing.assert_allclose(float(graph()), float(ours()), rtol=1e-2)
    peers = {"PyTorch": (eager, 4), "PyTorch in a CUDA graph": (graph, 1.1)}
    yield Row(f"{mlp.name}, AdamW step under `jit`, f32", ours, peers, 100)

    sizes = (64, 8, 16, 2, 1) if REHEARSING else (50257, 1024, 768, 12, 12)
    model, peer = models.gpts(models.SmallGpt, *sizes)
    data = tuple(np.random.default_rng(0).integers(sizes[0], size=(2, 16, sizes[1])))
    ours = mlps.shaped_step(model.astype(bf16), data, dev, shaped.jit)
    compiled = torch_step(peer.to(torch.bfloat16), data, "compiled")
    np.testing.assert_allclose(float(ours()), float(compiled()), rtol=2e-2)
    name = "GPT-2 124M, 16 x 1024 tokens, AdamW step under `jit`, bf16"
    yield Row(name, ours, {"`torch.compile`": (compiled, 0.9)}, 2)


def measured(dev: shaped.Device, row: Row) -> Iterator[tuple[str, ...]]:
    def finished(function: Callable[[], object]) -> None:
        for _ in range(row.queued):
            function()
        dev.synchronize() if REHEARSING else torch.cuda.synchronize()

    functions = {"shaped": row.ours} | {name: peer for name, (peer, _) in row.peers.items()}
    contestants = {name: functools.partial(finished, x) for name, x in functions.items()}
    times = harness.race(contestants, rounds=sized(7, 1), turn=1e-4 if REHEARSING else 0.05)
    for name, (_, target) in row.peers.items():
        speed = times[name] / times["shaped"]
        ours, theirs = (harness.duration(times[x] / row.queued) for x in ("shaped", name))
        verdict = "yes" if speed >= target else "**no**"
        yield row.name, ours, name, theirs, f"{speed:.2f}x", f"{target:.2f}x", verdict


def work(dev: shaped.Device) -> Iterator[Row]:
    for family in (activations, rows, products):
        for dtype in TYPES:
            yield from family(dev, dtype)
            dev.release_memory()
    yield from small_ops(dev)
    yield from steps(dev)


def main() -> None:
    dev = shaped.device(PLACE)
    shaped.seed(0)
    print(
        f"{getattr(dev, 'name', 'A rehearsal')}, PyTorch {torch.__version__}, {harness.machine()}"
    )
    header = ["Work", "shaped", "Beside", "Its time", "Speed", "Target", "Met"]
    harness.print_table(header, (line for row in work(dev) for line in measured(dev, row)))


if __name__ == "__main__":
    main()
