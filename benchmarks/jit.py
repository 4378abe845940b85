"""Jitted steps beside PyTorch eager, torch.compile and jax.jit: python -m benchmarks.jit [WORD ...]

Words pick the rows whose names hold them. All four get the same weights and data, in f32, and their
results are checked against each other before anything is timed. PyTorch has its fused AdamW, and
for images its channels-last format; for inference, torch.compile may also fold the weights.
"""

import copy
import functools
import itertools
import sys

import numpy as np
import torch

import shaped
from benchmarks import harness, jax_models, mlps, models, torch_models
from examples import resnet

PEERS = ("PyTorch", "torch.compile", "jax.jit")


def training(dev, model, make_peer, forward, data):
    steps = {
        "PyTorch": mlps.torch_step(make_peer(), data),
        "torch.compile": mlps.torch_step(make_peer(), data, torch.compile),
        "jax.jit": jax_models.training_step(forward, model, data),
        "shaped": mlps.shaped_step(model, data, dev, shaped.jit),
    }
    mlps.assert_same_losses(steps)
    return steps


def mlp_step(mlp, dev):
    steps = training(dev, mlp.model(), mlp.torch_model, jax_models.mlp, mlp.data())
    return steps | {"products": products_alone(mlp, dev)}


def products_alone(mlp, dev):
    """The step's matrix products, in the layouts that it has them in, and nothing else."""
    layers = [
        (dev.normal((mlp.batch, n)), dev.normal((m, n)), dev.normal((mlp.batch, m)))
        for n, m in itertools.pairwise(mlp.widths)
    ]
    pairs = [pair for x, w, g in layers for pair in ((x, w.mT), (g.mT, x))]
    pairs += [(g, w) for _, w, g in layers[1:]]
    return shaped.jit(lambda: [a @ b for a, b in pairs])


def gpt_step(dev):
    model, peer = models.gpts(models.SmallGpt, 256, 128, 128, 4, 4)
    data = tuple(np.random.default_rng(0).integers(256, size=(2, 8, 128)))
    return training(dev, model, lambda: copy.deepcopy(peer), jax_models.gpt, data)


def cnn_step(dev):
    model, data = models.small_cnn()

    def peer():
        return models.with_weights_of(model, torch_models.cnn()).to(
            memory_format=torch.channels_last
        )

    return training(dev, model, peer, jax_models.cnn, data)


def resnet18(dev):
    model = resnet.ResNet18(resnet.Classes(1000)).to(dev)
    photos = dev.normal((8, 3, resnet.Height(224), resnet.Width(224)))
    peer = models.with_weights_of(model, torch_models.ResNet18()).eval()
    x = torch.tensor(photos.numpy()).contiguous(memory_format=torch.channels_last)
    peer.to(memory_format=torch.channels_last)
    compiled = torch.compile(peer, options={"freezing": True})
    runs = {
        "shaped": functools.partial(shaped.jit(model), photos),
        "PyTorch": torch.inference_mode()(lambda: peer(x)),
        "torch.compile": torch.inference_mode()(lambda: compiled(x)),
        "jax.jit": jax_models.inference(jax_models.resnet18, model, photos.numpy()),
    }
    runs["shaped"]()
    ours, *others = (np.asarray(run()) for run in runs.values())
    for theirs in others:
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4 * np.abs(theirs).max())
    return runs


WORKLOADS = {
    **{f"{mlp.name} step": functools.partial(mlp_step, mlp) for mlp in mlps.MLPS},
    "GPT step": gpt_step,
    "CNN step": cnn_step,
    "ResNet-18 inference": resnet18,
}


def row(name, threads):
    shaped.seed(0)
    torch.compiler.reset()
    rounds = 25 if "MLP" in name else 7
    times = harness.race(WORKLOADS[name](shaped.Cpu(threads=threads)), rounds=rounds)
    ours, best = times["shaped"], min(times[peer] for peer in PEERS)
    floor = f"{ours / times['products']:.2f}x" if "products" in times else ""
    shown = (harness.duration(times[x]) for x in ("shaped", *PEERS))
    return name, threads, *shown, f"{best / ours:.2f}x", floor


def main():
    threads = harness.thread_count()
    torch.set_num_threads(threads)
    chosen = [name for name in WORKLOADS if any(word in name for word in sys.argv[1:] or [""])]
    header = ["Work", "Threads", "shaped.jit", *PEERS, "Against the best", "Over its products"]
    harness.print_table(header, (row(name, threads) for name in chosen))


if __name__ == "__main__":
    main()
