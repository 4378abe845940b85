"""Two single-threaded ranks against one, beside PyTorch's DistributedDataParallel.

python -m benchmarks.distributed

It starts its own ranks, with the `mpich` wheel's launcher. Every contestant trains on the same
joined batch with AdamW. They take turns in the same two processes, each confined to one core.
"""

import contextlib
import math
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks import harness
from tools.ranks import run

RANKS = 2
BATCHES = (4096, 1024, 128)
ROUNDS, TURN = 9, 0.15
LIBRARIES = ("shaped", "shaped.jit", "PyTorch")

Times = dict[tuple[str, bool], float]
"""Seconds for a step, by library and by whether all ranks take part."""


def launch() -> None:
    print(harness.machine(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        job = run(RANKS, ["-m", __spec__.name, folder], {"GLOO_SOCKET_IFNAME": "lo"})
        if job.returncode:
            sys.exit(job.stdout)
        print(Path(folder, "report").read_text(), end="")


def main(folder: str) -> None:
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["PMI_RANK"])]])
    # These come after the process is confined, so that their threads are too.
    import torch
    from mpi4py import MPI

    import shaped
    from benchmarks import mlps
    from shaped import distributed, nn, optim

    group = distributed.init("cpu")
    dev, store = group.device, f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=group.rank, world_size=group.size)

    def rest() -> None:
        """A barrier that does not spin, which would slow down a rank that is timed alone."""
        request = MPI.COMM_WORLD.Ibarrier()
        while not request.Test():
            time.sleep(0.002)

    def seconds(step: Callable, calls: int, together: bool) -> float:
        rest()
        if together:
            group.barrier()
        start = time.perf_counter()
        for _ in range(calls if together or group.rank == 0 else 0):
            step()
        elapsed = time.perf_counter() - start
        rest()
        return MPI.COMM_WORLD.allreduce(elapsed, MPI.MAX) / calls

    def race(steps: dict[tuple[str, bool], Callable]) -> Times:
        calls = {key: max(1, round(TURN / seconds(step, 3, key[1]))) for key, step in steps.items()}
        rounds = [
            {key: seconds(step, calls[key], key[1]) for key, step in steps.items()}
            for _ in range(ROUNDS)
        ]
        return {key: statistics.median(times[key] for times in rounds) for key in steps}

    def parallel_step(model: nn.Module, data: tuple, wrap: Callable) -> Callable:
        group.broadcast_parameters(model.to(dev))
        opt, (x, y) = optim.AdamW(model, lr=mlps.LR), map(dev.tensor, data)

        @wrap
        def step(x: shaped.Tensor, y: shaped.Tensor) -> shaped.Tensor:
            loss = nn.cross_entropy(model.forward_mut(x), y)
            opt.update(group.average(loss.backward()))
            return loss

        return lambda: step(x, y)

    def training_times(batch: int) -> Times:
        mlp = mlps.MLPS[1]._replace(batch=batch)
        whole = mlp.data()
        part = tuple(np.split(array, group.size)[group.rank] for array in whole)
        ddp = torch.nn.parallel.DistributedDataParallel(
            mlp.torch_model(), gradient_as_bucket_view=True, static_graph=True
        )
        steps = {
            ("shaped", False): mlps.shaped_step(mlp.model(), whole, dev),
            ("shaped", True): parallel_step(mlp.model(), part, lambda step: step),
            ("shaped.jit", False): mlps.shaped_step(mlp.model(), whole, dev, shaped.jit),
            ("shaped.jit", True): parallel_step(mlp.model(), part, shaped.jit),
            ("PyTorch", False): mlps.torch_step(mlp.torch_model(), whole),
            ("PyTorch", True): mlps.torch_step(ddp, part),
        }
        mlps.assert_same_losses(
            {
                key: lambda step=step: MPI.COMM_WORLD.allreduce(float(step())) / group.size
                for key, step in steps.items()
            }
        )
        return race(steps)

    def averaging_time(nbytes: int) -> float:
        x = dev.ones((nbytes // 4,))
        group.average(x)
        (took,) = race({("average", True): lambda: group.average(x)}).values()
        return took

    gradient_bytes = sum(4 * p.size for p in mlps.MLPS[1].model().parameters().values())
    training = {batch: training_times(batch) for batch in BATCHES}
    latency, transfer = map(averaging_time, (4, gradient_bytes))
    if group.rank == 0:  # By way of a file, since the launcher can drop a job's last output.
        with Path(folder, "report").open("w") as file, contextlib.redirect_stdout(file):
            report(training, gradient_bytes, latency, transfer - latency)
    torch.distributed.destroy_process_group()


def report(training: dict[int, Times], nbytes: int, latency: float, transfer: float) -> None:
    header = "Joined batch", "Library", "One rank", "Two ranks", "Speed-up", "Against DDP"
    rows = (
        (
            f"{batch:,}",
            name,
            harness.duration(times[name, False]),
            harness.duration(times[name, True]),
            f"{times[name, False] / times[name, True]:.2f}x",
            f"{times['PyTorch', True] / times[name, True]:.2f}x",
        )
        for batch, times in training.items()
        for name in LIBRARIES
    )
    harness.print_table(header, rows)

    def efficiency(compute: float, ranks: int) -> str:
        talk = latency * math.log2(ranks) + 2 * (ranks - 1) / ranks * transfer
        return f"{compute / (compute + talk):.0%}"

    print(f"\nB = {nbytes:,} bytes, L = {harness.duration(latency)}, ", end="")
    print(f"R = {nbytes / transfer / 1e9:.2g} GB/s. Projected efficiency:")
    computes = [times["shaped", False] for times in training.values()]
    rows = ((f"{n:,}", *(efficiency(t, n) for t in computes)) for n in (8, 64, 256, 1024))
    harness.print_table(("Ranks", *(f"{batch:,} rows each" for batch in training)), rows)


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else launch()
