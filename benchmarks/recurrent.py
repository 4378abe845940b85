"""`LSTM` and `GRU` beside PyTorch's, both eager: inference, and a forward and backward pass."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks import harness
from shaped import Cpu, nn

SIZES = [(1, 50, 64, 64), (32, 50, 128, 128), (64, 35, 256, 512)]
"""Batch, positions, inputs and hidden units."""


def main() -> None:
    """Print a table for each count of threads."""
    threads = harness.thread_count()
    header = ["Layer", "Batch, positions, in, hidden", "Pass", "shaped", "PyTorch", "Speed-up"]
    print(f"\n{threads} thread(s)")
    rows = (row for name in ("LSTM", "GRU") for size in SIZES for row in _rows(name, size, threads))
    harness.print_table(header, rows)


def _rows(name: str, size: tuple[int, ...], threads: int) -> Iterator[list[object]]:
    torch.set_num_threads(threads)
    dev, (*_, inputs, hidden) = Cpu(threads=threads), size
    ours = getattr(nn, name)(inputs, hidden).to(dev)
    theirs = getattr(torch.nn, name)(inputs, hidden, batch_first=True)
    theirs.load_state_dict({path: torch.from_dlpack(x) for path, x in ours.parameters().items()})
    x: Any = dev.normal(size[:3])
    peer_x = torch.from_dlpack(x)

    def train() -> Any:
        return ours.forward_mut(x)[0].square().sum().backward()[ours.weight_hh_l0]

    def peer_train() -> Any:
        theirs.zero_grad()
        theirs(peer_x)[0].square().sum().backward()
        return theirs.weight_hh_l0.grad

    for title, mine, peer in [
        ("inference", lambda: ours(x)[0], torch.inference_mode()(lambda: theirs(peer_x)[0])),
        ("with backward", train, peer_train),
    ]:
        expected = peer().numpy()
        np.testing.assert_allclose(mine().numpy(), expected, atol=1e-4 * abs(expected).max())
        own, other = harness.race({"shaped": mine, "PyTorch": peer}, rounds=7).values()
        durations = map(harness.duration, (own, other))
        yield [name, ", ".join(map(str, size)), title, *durations, f"{other / own:.2f}"]


if __name__ == "__main__":
    main()
