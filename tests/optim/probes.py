"""Models whose gradients are whatever a test wants them to be."""

import numpy as np
import pytest

from shaped import Cpu, f64, nn

backends = pytest.mark.parametrize("cpu", [Cpu(), Cpu(native=False)], ids=["native", "numpy"])


class Probe(nn.Module):
    """Bare parameters, by keyword."""

    def __init__(self, device=None, dtype=f64, **values):
        for name, value in values.items():
            setattr(self, name, nn.Parameter((device or Cpu()).tensor(value, dtype)))

    def loss(self, **slopes):
        """A loss whose gradient in each named parameter is the value given."""
        with self.training():
            pairs = ((getattr(self, name), slope) for name, slope in slopes.items())
            terms = [(p.astype(f64) * p.device.tensor(slope, f64)).sum() for p, slope in pairs]
            return sum(terms[1:], terms[0])


def step(opt, **slopes):
    opt.update(opt.backward(opt.model.loss(**slopes)))


def wide(x):
    return x.numpy().astype(np.float64)
