"""How much `model.load` adds to a process's peak memory, for three pretrained models. Linux only.

python -m benchmarks.loading
"""

import multiprocessing
import re
import resource
from pathlib import Path

from huggingface_hub import hf_hub_download
from safetensors import safe_open

from benchmarks import harness
from shaped import Cpu, f32, i64, nn

MODELS = (
    "timm/resnet18.a1_in1k",
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
)


class Blank(nn.Module):
    """A buffer for each entry of a file. Matrices are transposed, which is the harder case."""

    def __init__(self, path: str) -> None:
        with safe_open(path, "np") as file:
            entries = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            for name, entry in entries.items():
                shape, dtype = entry.get_shape(), i64 if entry.get_dtype() == "I64" else f32
                setattr(self, name, nn.Buffer(Cpu().ones((*shape[:-2], *shape[:-3:-1]), dtype)))


def measure(path: str) -> tuple[int, int]:
    """The model's size, and how far above the memory in use the peak was, in bytes."""
    model = Blank(path)
    size = sum(x.size * x.dtype.itemsize for x in model.buffers().values())
    (before,) = re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())
    model.load(path, transpose="*")
    return size, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - int(before)) * 1024


def main() -> None:
    print(harness.machine())
    paths = [hf_hub_download(name, "model.safetensors") for name in MODELS]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as processes:
        results = processes.map(measure, paths, chunksize=1)
    rows = (
        (name, f"{size / 2**20:.0f} MiB", f"{added / size:.2f}x")
        for name, (size, added) in zip(MODELS, results, strict=True)
    )
    harness.print_table(("Model", "Size", "Added by loading"), rows)


if __name__ == "__main__":
    main()
