"""A run in format version 1, with the state of every optimizer, goes on as it did in PyTorch.

Never write version1-optimizers.safetensors again. tests/peers/checkpoint shows how it was made.
"""

from pathlib import Path

import numpy as np
import pytest

import shaped
from shaped import Cpu, bf16, checkpoint, data, f32, f64, nn, optim
from tests.checkpoint.test_format import KEY, parsed
from tests.optim.probes import Probe, step

FIXTURE = Path(__file__).with_name("version1-optimizers.safetensors")
CPU = Cpu(native=False)

START = {"w": [1.0, -2.0], "b": 0.5, "idle": 3.0}
_SGD = {"lr": 0.125, "dampening": 0, "weight_decay": 0.25}
_ADAM = {"lr": 0.125, "betas": (0.5, 0.25), "eps": 0.5, "weight_decay": 0.25}
_RMSPROP = {"lr": 0.125, "alpha": 0.75, "eps": 0.5, "weight_decay": 0.25}
SETTINGS = {
    "plain": ("SGD", _SGD | {"momentum": 0}),
    "damped": ("SGD", _SGD | {"momentum": 0.5, "dampening": 0.25}),
    "nesterov": ("SGD", _SGD | {"momentum": 0.5, "nesterov": True}),
    "rms": ("RMSprop", _RMSPROP | {"momentum": 0}),
    "centered": ("RMSprop", _RMSPROP | {"momentum": 0.5, "centered": True}),
    "amsgrad": ("Adam", _ADAM | {"amsgrad": True}),
    "half": ("AdamW", _ADAM | {"lr": 2.0**-5}),
}


def trained_in(taken):
    """`b` sits out one step, and so has a count of its own. `idle` never has any state."""
    return ("w",) if taken == 1 else ("w", "b")


def slope(name, taken):
    size = [4.0, -8.0, 1.0, 0.5, -0.25][taken]
    return [size, 1.0] if name == "w" else size


def run():
    """A run of the same structure as the saved one, with other values and settings."""
    model, optimizers = Probe(), []
    for name, (kind, settings) in SETTINGS.items():
        dtype = {"nesterov": f64, "half": bf16}.get(name, f32)
        part = Probe(CPU, dtype, w=[0, 0], b=0, idle=0)
        part.tied = part.w
        setattr(model, name, part)
        options = {"groups": [optim.Group(part.b)], "schedule": optim.Warmup(8), "unused": "skip"}
        changed = settings | {"lr": 9, "weight_decay": 9}
        optimizers.append(getattr(optim, kind)(part, **changed, **options))
    model.count, model.seen = nn.Buffer(CPU.tensor(0)), nn.Buffer(CPU.tensor([False, True]))
    rows = CPU.arange(7)
    batches = [
        data.batches(rows, batch_size=2, shuffle=True),
        data.batches(rows, batch_size=2, drop_last=True),
        data.batches(rows, batch_size=4),  # Between epochs, the data is free to change.
    ]
    return model, optimizers, batches


def test_it_goes_on_as_pytorch_did():
    model, optimizers, batches = run()
    later = checkpoint.restore(FIXTURE, model, *optimizers, *batches)["later"]
    for opt in optimizers:
        for taken in 3, 4:
            step(opt, **{name: slope(name, taken) for name in trained_in(taken)})
    assert model.parameters().keys() == later.keys()
    for path, parameter in model.parameters().items():
        assert parameter.tolist() == pytest.approx(later[path], rel=1e-6), path
    assert (model.count.item(), model.seen.tolist()) == (3, [True, False])
    assert model.half.tied is model.half.w

    order = np.random.RandomState((2**32 - 1, 2**32 - 3)).permutation(7).tolist()
    rest = [[x.tolist() for (x,) in epoch] for epoch in batches]
    assert rest == [[order[2:4], order[4:6], order[6:]], [[4, 5]], [[0, 1, 2, 3], [4, 5, 6]]]

    drawn = CPU.uniform((3,)).tolist()
    shaped.seed(-12345)
    assert CPU.uniform((3,)).tolist() == drawn


def test_it_is_what_is_written(tmp_path):
    model, optimizers, batches = run()
    parts = model, *optimizers, *batches
    checkpoint.save(tmp_path / "run", *parts, extra=checkpoint.restore(FIXTURE, *parts))
    (record, tensors), (old, old_tensors) = parsed(tmp_path / "run"), parsed(FIXTURE)
    del record["batches"][2], old["batches"][2], old["random"][1]
    assert record == old
    assert f"{KEY}/6/master/half.w" in tensors
    np.testing.assert_equal(tensors, old_tensors)
