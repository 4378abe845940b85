"""Every activation in f32, beside PyTorch and `jax.jit`.

    python -m benchmarks.activations [--quick] [NAME ...]

One thread runs 2^18 elements, and all cores run 2^24. "With backward" is `op(x).sum()` and its
gradient. Each library allocates its results in its usual way, and all are checked to agree.
`--quick` takes fewer turns, and runs only a few of the ops at 2^24.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import shaped
from benchmarks import harness

ROW = 1024


class Op(NamedTuple):
    torch: Callable[[Any], Any]
    jax: Callable[[Any], Any]
    args: tuple[float, ...] = ()
    span: tuple[float, float] = (-4, 4)
    cheap: bool = False
    """Whether it is so little arithmetic that memory should limit it."""


def same(name: str, **options: Any) -> Op:
    return Op(getattr(torch, name), getattr(jnp, name), **options)


POSITIVE, UNIT = (0.1, 8), (-0.99, 0.99)
SLOPE = torch.tensor([0.25])

OPS = {
    "relu": Op(torch.relu, jax.nn.relu, cheap=True),
    "relu6": Op(functional.relu6, jax.nn.relu6, cheap=True),
    "squared_relu": Op(lambda x: x.relu().square(), lambda x: jax.nn.relu(x) ** 2, cheap=True),
    "leaky_relu": Op(functional.leaky_relu, jax.nn.leaky_relu, (0.01,), cheap=True),
    "prelu": Op(
        lambda x: torch.prelu(x, SLOPE), lambda x: jax.nn.leaky_relu(x, 0.25), (0.25,), cheap=True
    ),
    "thresholded_relu": Op(
        lambda x: torch.threshold(x, 1, 0), lambda x: jnp.where(x > 1, x, 0), cheap=True
    ),
    "hard_shrink": Op(torch.hardshrink, lambda x: jnp.where(abs(x) > 0.5, x, 0), cheap=True),
    "softshrink": Op(functional.softshrink, lambda x: x - jnp.clip(x, -0.5, 0.5), cheap=True),
    "hard_sigmoid": Op(functional.hardsigmoid, jax.nn.hard_sigmoid, cheap=True),
    "hard_swish": Op(functional.hardswish, jax.nn.hard_swish, cheap=True),
    "elu": Op(functional.elu, jax.nn.elu),
    "selu": Op(functional.selu, jax.nn.selu),
    "accurate_gelu": Op(functional.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
    "fast_gelu": Op(lambda x: functional.gelu(x, approximate="tanh"), jax.nn.gelu),
    "quick_gelu": Op(lambda x: x * (1.702 * x).sigmoid(), lambda x: x * jax.nn.sigmoid(1.702 * x)),
    "silu": Op(functional.silu, jax.nn.silu),
    "mish": Op(functional.mish, jax.nn.mish),
    "sigmoid": Op(torch.sigmoid, jax.nn.sigmoid),
    "logsigmoid": Op(functional.logsigmoid, jax.nn.log_sigmoid),
    "tanh": same("tanh"),
    "tanh_shrink": Op(functional.tanhshrink, lambda x: x - jnp.tanh(x)),
    "softplus": Op(functional.softplus, jax.nn.softplus),
    "softsign": Op(functional.softsign, jax.nn.soft_sign),
    "softmax": Op(lambda x: x.softmax(-1), jax.nn.softmax),
    "log_softmax": Op(lambda x: x.log_softmax(-1), jax.nn.log_softmax),
    **{n: same(n, cheap=True) for n in ("abs", "sign", "square", "ceil", "floor", "round")},
    **{n: same(n, span=POSITIVE) for n in ("sqrt", "reciprocal", "log", "log1p")},
    "rsqrt": Op(torch.rsqrt, jax.lax.rsqrt, span=POSITIVE),
    "erf": Op(torch.erf, jax.lax.erf),
    **{n: same(n) for n in ("exp", "expm1", "sin", "cos", "tan", "atan")},
    **{n: same(n, span=UNIT) for n in ("asin", "acos")},
}
FEW = "relu", "hard_swish", "accurate_gelu", "softmax"

Contestants = dict[str, Callable[[], Any]]


def contestants(name: str, device: shaped.Cpu, size: int) -> tuple[Contestants, Contestants]:
    """Each library's forward pass, and its forward pass with the backward one."""
    op, method = OPS[name], getattr(shaped, name)
    data = np.random.default_rng(0).uniform(*op.span, (size // ROW, ROW)).astype(np.float32)
    ours, theirs, jaxs = device.tensor(data), torch.tensor(data), jnp.asarray(data)
    leaf = theirs.detach().requires_grad_()
    jax_forward = jax.jit(op.jax)
    jax_both = jax.jit(jax.value_and_grad(lambda x: op.jax(x).sum()))

    def our_gradient() -> Any:
        x = ours.trace()
        return method(x, *op.args).sum().backward()[x]

    forward = {
        "shaped": lambda: method(ours, *op.args),
        "torch": lambda: op.torch(theirs),
        "jax": lambda: jax_forward(jaxs).block_until_ready(),
    }
    both = {
        "shaped": our_gradient,
        "torch": lambda: torch.autograd.grad(op.torch(leaf).sum(), leaf)[0],
        "jax": lambda: jax.block_until_ready(jax_both(jaxs))[1],
    }
    return forward, both


def check(name: str, runs: Contestants) -> None:
    ours, *others = (np.asarray(run()) for run in runs.values())
    for other in others:
        # The libraries differ at kinks, which a few of the points hit.
        agreeing = np.isclose(ours, other, rtol=1e-4, atol=1e-5).mean()
        assert agreeing > 0.9999, f"{name}: only {agreeing:.2%} of the results agree"


def first_call(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def main() -> None:
    os.environ["SHAPED_CACHE_DIR"] = os.devnull  # So that a first call builds its kernel.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("names", nargs="*")
    options = parser.parse_args()
    if unknown := set(options.names) - set(OPS):
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    threads = harness.thread_count()
    torch.set_num_threads(threads)
    device, power = shaped.Cpu(threads=threads), 18 if threads == 1 else 24
    rounds, turn = 5 if options.quick else 9, 0.005 if threads == 1 else 0.1
    names = options.names or (FEW if options.quick and threads > 1 else OPS)
    source, target = torch.ones(2**power), torch.zeros(2**power)
    copiers = {
        "in parallel": lambda: target.copy_(source),
        "by memcpy": lambda: np.copyto(target.numpy(), source.numpy()),
    }
    device.ones((2**power // ROW, ROW)).sum().item()  # LLVM loads with the first kernel of all.
    speedups: dict[str, dict[str, float]] = {}
    copies, first_calls = {}, {}

    def row(name: str) -> list[str]:
        cells = [name]
        forward, both = contestants(name, device, 2**power)
        first_calls[name] = first_call(forward["shaped"])
        for mode, runs in (("forward", forward), ("with backward", both)):
            check(name, runs)
            if runs is forward and OPS[name].cheap:
                runs.update(copiers)
            times = harness.race(runs, rounds=rounds, turn=turn)
            for peer, title in (("torch", "PyTorch"), ("jax", "JAX")):
                ratio = times[peer] / times["shaped"]
                speedups.setdefault(f"{mode}, against {title}", {})[name] = ratio
            if copiers.keys() <= times.keys():
                copies[name] = min(map(times.pop, copiers)) / times["shaped"]
            cells += [*map(harness.duration, times.values())]
            cells.append(f"{times['torch'] / times['shaped']:.2f}x")
        return cells

    print(f"\n2^{power} elements, {threads} thread{'s' * (threads > 1)}")
    peers = ["PyTorch", "JAX", "Speed-up on PyTorch"]
    header = ["Op", "Forward", *peers, "With backward", *peers]
    harness.print_table(header, map(row, names))
    if copies:
        speedups["cheap ops, against the faster of `copy_` and `memcpy`"] = copies
    harness.print_table(
        ["Speed", "Geometric mean", "Least"],
        (
            [title, f"{statistics.geometric_mean(x.values()):.2f}x", f"{low:.2f}x ({name})"]
            for title, x in speedups.items()
            for low, name in [min(zip(x.values(), x, strict=True))]
        ),
    )
    if threads == 1:
        slowest = max(first_calls, key=first_calls.__getitem__)
        median, most = statistics.median(first_calls.values()), first_calls[slowest]
        print(f"\nFirst call: {harness.duration(median)} at the median,", end=" ")
        print(f"{harness.duration(most)} at most ({slowest})")


if __name__ == "__main__":
    main()
