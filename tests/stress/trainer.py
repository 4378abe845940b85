"""A small training run, whose whole state can be compared with another's."""

import os

import shaped
from shaped import nn, optim

FULL = os.environ.get("SHAPED_TEST_DEPTH") == "full"


class Trainer:
    def __init__(self, dev, jitted, *, seed=0, dropout=0.25, norm=False, **options):
        first, last = nn.Linear(6, 8), nn.Linear(8, 6, bias=False)
        self.model = first >> nn.Dropout(dropout) >> last
        if norm:
            self.model = self.model >> nn.BatchNorm1d(6)
        self.model.to(dev)
        for i, parameter in enumerate(self.model.parameters().values()):
            parameter.assign(wave(dev, parameter.shape, seed + i))
        self.opt = optim.AdamW(self.model, lr=0.01, **options)
        self.x = wave(dev, (5, 6), seed)
        self.step = shaped.jit(self.eager_step) if jitted else self.eager_step

    def loss(self):
        with self.model.training():
            return nn.mse_loss(self.model(self.x), self.x)

    def eager_step(self):
        loss = self.loss()
        self.opt.update(self.opt.backward(loss))
        return loss

    def seeded_step(self):
        shaped.seed(self.opt.steps)
        return self.step()

    def state(self):
        """Weights, buffers, moments and counts. The optimizer's zeros may or may not exist yet."""
        states = [state for state in self.opt._states.values() if state.steps]
        tensors = [*self.model.parameters().values(), *self.model.buffers().values()]
        tensors += [x for state in states for x in state.tensors.values()]
        return self.opt.steps, [x.steps for x in states], [x.numpy().tobytes() for x in tensors]


def wave(dev, shape, phase):
    """Values that use no random numbers, since those are shared by every thread."""
    total = dev.zeros(shape).size
    return (dev.arange(total, shaped.f32) + float(phase)).sin().reshape(shape)
