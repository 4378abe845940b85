"""Eager ops and training steps beside PyTorch, and the cost of importing the library."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import torch

import shaped
from benchmarks import harness, mlps


def small_ops(device: shaped.Device) -> Iterator[tuple[str, dict]]:
    values = np.linspace(-1, 1, 64, dtype=np.float32)
    ours, theirs = device.tensor(values), torch.from_numpy(values)
    ops = {
        "x.relu()": lambda x: lambda: x.relu(),
        "x + x": lambda x: lambda: x + x,
        "x * 2.0": lambda x: lambda: x * 2.0,
        "x.sum()": lambda x: lambda: x.sum(),
    }
    for name, on in ops.items():
        np.testing.assert_allclose(on(ours)(), on(theirs)(), atol=1e-5)
        yield f"`{name}`, 64 floats", {"shaped": on(ours), "torch": on(theirs)}


def training_steps(device: shaped.Device) -> Iterator[tuple[str, dict]]:
    for mlp in mlps.MLPS:
        steps = {
            "shaped": mlps.shaped_step(mlp.model(), mlp.data(), device),
            "torch": mlps.torch_step(mlp.torch_model(), mlp.data()),
        }
        mlps.assert_same_losses(steps)
        yield f"{mlp.name}, training step", steps


def products(device: shaped.Device) -> Iterator[tuple[str, dict]]:
    values = np.random.default_rng(0).random((1024, 1024), np.float32)
    ours, theirs = device.tensor(values), torch.from_numpy(values)
    np.testing.assert_allclose(ours @ ours, theirs @ theirs, rtol=1e-5)
    yield "`x @ x`, 1024 by 1024", {"shaped": lambda: ours @ ours, "torch": lambda: theirs @ theirs}


def import_time() -> float:
    """The seconds that `import shaped` takes once NumPy is imported."""
    script = (
        "import numpy, time; t = time.perf_counter(); import shaped; print(time.perf_counter() - t)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(9)]
    return statistics.median(runs)


def main() -> None:
    threads = harness.thread_count()
    torch.set_num_threads(threads)
    device = shaped.Cpu(threads=threads)

    def rows() -> Iterator[list[str]]:
        for cases in (small_ops, training_steps, products):
            for name, contestants in cases(device):
                ours, theirs = harness.race(contestants, rounds=25).values()
                yield [name, *map(harness.duration, (ours, theirs)), f"{theirs / ours:.2f}x"]

    harness.print_table([f"Threads: {threads}", "shaped", "PyTorch", "Speed-up"], rows())
    if threads == 1:
        print(f"\n`import shaped` takes {harness.duration(import_time())} more than NumPy.")


if __name__ == "__main__":
    main()
