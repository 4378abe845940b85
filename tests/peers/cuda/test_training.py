import numpy as np
import pytest
from sklearn.datasets import load_digits

import shaped
from shaped import Cpu, f32, i64, nn, optim

STEPS, BATCH = 50, 32


def losses(device, wrap):
    shaped.seed(0)
    model = (nn.Linear(64, 128) >> nn.ReLU() >> nn.Dropout(0.1) >> nn.Linear(128, 10)).to(device)
    opt = optim.AdamW(model, lr=3e-3)
    images, labels = load_digits(return_X_y=True)
    images, labels = device.tensor(images / 16, f32), device.tensor(labels, i64)

    @wrap
    def step(x, y):
        with model.training():
            loss = nn.cross_entropy(model(x), y)
        opt.update(loss.backward())
        return loss

    batches = (slice(i * BATCH, (i + 1) * BATCH) for i in range(STEPS))
    queued = [step(images[batch], labels[batch]) for batch in batches]
    return np.array([loss.item() for loss in queued])


@pytest.mark.parametrize("wrap", [lambda step: step, shaped.jit], ids=["eager", "jit"])
def test_cpu_and_cuda_train_alike(gpu, wrap):
    expected = losses(Cpu(), lambda step: step)
    assert expected[-5:].mean() < expected[0] / 2
    np.testing.assert_allclose(losses(gpu, wrap), expected, rtol=0, atol=1e-4)
