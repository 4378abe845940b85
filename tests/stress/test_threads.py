"""Eight threads at once, which the interpreter switches between as often as it can."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shaped
from shaped import Cpu, Ok, f64, i64, nn
from tests.stress.trainer import FULL, Trainer, wave

THREADS = 8
ROUNDS = 300 if FULL else 8

fresh_sizes = itertools.count(1000)


def together(work):
    """`work(0)` to `work(7)`, started at the same moment."""
    gate, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        gate.wait()
        return work(number)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
def test_each_trains_a_model_of_its_own(dev, jitted):
    def train(number):
        trainer = Trainer(dev, jitted, seed=number % 2, dropout=0.0)
        for _ in range(ROUNDS):
            trainer.step()
        return trainer.state()

    assert together(train) == [train(0), train(1)] * (THREADS // 2)


class Net(nn.Module):
    def __init__(self):
        self.body = nn.Linear(6, 8) >> nn.Dropout(0.0) >> nn.Linear(8, 6, bias=False)

    @shaped.jit
    def forward(self, x):
        return self.body(x)

    def by_numpy(self, x):
        w, b, v = (p.numpy() for p in self.parameters().values())
        return (x.numpy() @ w.T + b) @ v.T


@pytest.mark.parametrize("how", ["eager", "function", "module", "method"])
def test_all_infer_with_one_model_from_its_first_call(how):
    for _ in range(ROUNDS // 8):
        model = Net()
        shared = {
            "eager": model.body,
            "function": shaped.jit(lambda x, model=model: model.body(x)),
            "module": shaped.jit(model.body),
            "method": model,
        }[how]

        def infer(number, model=model, shared=shared):
            for turn in range(8):
                x = wave(Cpu(), (5 + turn % 2, 6), number)
                np.testing.assert_allclose(model.by_numpy(x), shared(x).numpy(), atol=1e-5)

        together(infer)


@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
def test_all_take_gradients_of_one_model(jitted):
    model, x = Net(), wave(Cpu(), (5, 6), 0)
    weight, forward = model.body[0].weight, model if jitted else model.body

    def gradients(number):
        with model.training():
            loss = (forward(x) + forward(x)).sum()
        return loss.backward()

    last = model.body[2].weight.numpy()
    expected = 2 * np.outer(last.sum(0), x.numpy().sum(0))
    for _ in range(ROUNDS):
        found = together(gradients)
        for grads in found:
            np.testing.assert_allclose(grads[weight].numpy(), expected, atol=1e-5)
        weight.assign(weight)
        assert all(weight._mark in grads._stale() for grads in found)


def test_a_mode_is_one_threads_own_even_if_its_block_is_shared():
    model = nn.Dropout()
    block = model.training()

    def toggle(number):
        with model.training(stochastic=number % 2 == 0):
            for _ in range(20 * ROUNDS):
                with block:
                    assert model.is_stochastic
                assert model.is_stochastic == (number % 2 == 0)

    together(toggle)


@pytest.mark.parametrize("jitted", [False, True], ids=["eager", "jit"])
def test_no_random_number_is_drawn_twice_or_passed_over(jitted):
    def draw():
        return Cpu().uniform((4,), f64)

    shared = shaped.jit(draw) if jitted else draw
    found = together(lambda _: [shared().tolist() for _ in range(10 * ROUNDS)])
    shaped.seed(0)
    expected = Cpu().uniform((np.size(found),), f64).numpy()
    np.testing.assert_equal(np.sort(found, None), np.sort(expected))


def test_all_meet_the_same_new_shapes():
    sizes = list(itertools.islice(fresh_sizes, 3 * ROUNDS))
    found = together(lambda _: [Cpu().arange(size, i64) for size in sizes])
    for size, tensors in zip(sizes, zip(*found, strict=True), strict=True):
        assert len({x._spec for x in tensors}) == 1
        assert {x.numpy().sum() for x in tensors} == {size * (size - 1) // 2}


def test_all_compete_for_one_budget():
    dev = Cpu(memory_limit=16 << 10)

    def hoard(number):
        held = []
        for turn in range(20 * ROUNDS):
            result = dev.try_full((256 + 64 * (turn % 3),), number)
            if isinstance(result, Ok):
                held.append(result.value)
            else:
                assert all((x.numpy() == number).all() for x in held)
                del held[::2]
        return held

    kept = together(hoard)
    assert dev.memory_in_use == sum(4 * x.size for held in kept for x in held) <= 16 << 10
    del kept
    assert dev.memory_in_use == 0
