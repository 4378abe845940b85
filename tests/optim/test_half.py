"""Master weights and loss scaling."""

import math

import numpy as np
import pytest

from shaped import TapeError, bf16, f16, f32, optim
from shaped.formulas import updates
from shaped.tensor.lifting import Pointwise
from tests.optim.probes import Probe, backends, step, wide

halves = pytest.mark.parametrize("half", [f16, bf16])


@backends
@halves
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.RMSprop])
def test_a_half_model_is_the_f32_one_rounded(cpu, half, kind):
    rng = np.random.default_rng(0)
    start, *slopes = rng.normal(size=(30, 100)).astype(half.type).astype(np.float32)
    narrow, full = (kind(Probe(cpu, dtype, w=start), lr=1e-4) for dtype in (half, f32))
    for slope in slopes:
        step(narrow, w=slope)
        step(full, w=slope)
        assert np.array_equal(narrow.model.w.numpy(), full.model.w.numpy().astype(half.type))
    assert narrow.model.w.dtype is half


@backends
@halves
def test_a_master_counts_exactly_where_it_rounds_to_the_parameter(cpu, half):
    """Every finite half value, the ties between neighbours, and the f32 values next to those."""
    values = np.arange(0x7C00 if half is f16 else 0x7F80, dtype=np.uint16).view(half.type)
    values = values.astype(np.float32)
    ties = values[:-1] + (values[1:] - values[:-1]) / 2
    masters = np.concatenate(
        [values[:-1], ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)]
    )
    refined = Pointwise(lambda p, master: updates.refined(p, master, half))
    for sign in 1, -1:
        for neighbour in values[:-1], values[1:]:
            p, master = sign * np.tile(neighbour, 4), sign * masters
            expected = np.where(master.astype(half.type).astype(np.float32) == p, master, p)
            assert np.array_equal(refined(cpu.tensor(p), cpu.tensor(master)).numpy(), expected)


@halves
def test_the_master_follows_assign_and_astype(half):
    model = Probe(dtype=half, w=1.0)
    opt = optim.SGD(model, lr=2.0**-14)
    step(opt, w=1.0)
    model.w.assign(model.w.device.tensor(3.0, half))
    step(opt, w=2.0**13)
    assert model.w.item() == 2.5
    model.astype(f32)
    step(opt, w=2.0**13)
    model.astype(half)
    for _ in range(16):  # Each of these is too small to change a half by itself.
        step(opt, w=2.0**3 if half is bf16 else 1.0)
    assert model.w.item() == 2 - (2.0**-7 if half is bf16 else 2.0**-10)


@backends
def test_loss_scaling_saves_gradients_that_would_underflow(cpu):
    model = Probe(cpu, f16, w=[1.0])
    opt = optim.SGD(model, lr=2.0**29, loss_scale=optim.LossScale())
    assert model.loss(w=[2.0**-30]).backward()[model.w].tolist() == [0]
    grads = opt.backward(model.loss(w=[2.0**-30]))
    assert grads[model.w].tolist() == [2.0**-30]
    opt.update(grads.clip_norm(1))
    assert model.w.tolist() == [0.5]


@backends
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 1e4])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [(optim.AdamW, {"weight_decay": 0.5}), (optim.SGD, {"momentum": 0.9, "dampening": 0.5})],
)
def test_an_overflowed_step_leaves_no_trace(cpu, bad, kind, settings):
    slopes = np.random.default_rng(1).integers(-8, 8, (4, 2, 33)) / 8
    models = [Probe(cpu, f16, a=np.ones(33), b=np.ones(33)) for _ in range(2)]
    scaled = kind(models[0], lr=0.1, loss_scale=optim.LossScale(1024), **settings)
    plain = kind(models[1], lr=0.1, **settings)
    for a, b in slopes:
        step(scaled, a=a, b=np.where(np.arange(33) == 32, bad, b))
        for opt in scaled, plain:
            step(opt, a=a, b=b)
        assert np.array_equal(wide(models[0].a), wide(models[1].a))
        assert np.array_equal(wide(models[0].b), wide(models[1].b))
    assert (scaled.loss_scale.value.item(), scaled.steps) == (64, 8)


@backends
def test_the_scale_grows_after_a_streak(cpu):
    scale = optim.LossScale(8, growth_factor=4, backoff_factor=0.125, growth_interval=2)
    opt, seen = optim.SGD(Probe(cpu, f16, w=1.0), loss_scale=scale), []
    for slope in 1, 1, 1, math.inf, 1, 1, 1:
        step(opt, w=float(slope))
        seen.append(scale.value.item())
    assert seen == [8, 32, 32, 4, 4, 16, 16]


@pytest.mark.parametrize(("start", "slope"), [(2.0**126, 0.0), (2.0**-24, math.nan)])
def test_the_scale_stays_finite_and_positive(start, slope):
    scale = optim.LossScale(start, growth_factor=4, growth_interval=1)
    step(optim.SGD(Probe(dtype=f32, w=1.0), loss_scale=scale), w=slope)
    assert scale.value.item() == start


def test_unscaled_gradients_are_refused():
    model = Probe(dtype=f16, w=1.0)
    with pytest.raises(TapeError, match=r"opt.backward\(loss\)"):
        optim.SGD(model, loss_scale=optim.LossScale()).update(model.loss(w=1.0).backward())
