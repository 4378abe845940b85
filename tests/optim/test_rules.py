"""Each optimizer against two steps worked out by hand, from w = 1 with gradients 2 and then -1."""

from math import sqrt

import numpy as np
import pytest

from shaped import optim
from tests.optim.probes import Probe, backends, step

# Adam with betas (0.5, 0.75): the unbiased moments are 2 and 4, and then 0 and 16/7.
ADAM = {"betas": (0.5, 0.75), "eps": 0.5}
# With an L2 penalty of 1, the gradients are 3 and -1 + 32/35.
G = -3 / 35
L2_MOMENTS = (0.75 + 0.5 * G) / 0.75, (1.6875 + 0.25 * G * G) / 0.4375
# RMSprop with alpha 0.75: the squares are 1 and 1, and the means 0.5 and 0.125.
RMS = {"alpha": 0.75, "eps": 1.0}
CENTRED = 0.2 / (sqrt(0.75) + 1), 0.1 / (sqrt(63 / 64) + 1)

CASES = [
    (optim.SGD, {}, 0.8, 0.9),
    (optim.SGD, {"weight_decay": 0.5}, 0.75, 0.8125),
    (optim.SGD, {"momentum": 0.9}, 0.8, 0.72),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5}, 0.8, 0.67),
    (optim.SGD, {"dampening": 0.5}, 0.8, 0.9),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}, 0.62, 0.648),
    (optim.Adam, ADAM, 0.92, 0.92),
    (
        optim.Adam,
        ADAM | {"weight_decay": 1},
        32 / 35,
        32 / 35 - 0.1 * L2_MOMENTS[0] / (sqrt(L2_MOMENTS[1]) + 0.5),
    ),
    (optim.AdamW, ADAM | {"weight_decay": 1}, 0.82, 0.738),
    # With no memory the square falls from 4 to 1, and AMSGrad keeps the 4.
    (optim.Adam, {"betas": (0, 0), "eps": 0}, 0.9, 1.0),
    (optim.Adam, {"betas": (0, 0), "eps": 0, "amsgrad": True}, 0.9, 0.95),
    (optim.RMSprop, RMS, 0.9, 0.95),
    (optim.RMSprop, RMS | {"momentum": 0.75}, 0.9, 0.875),
    (optim.RMSprop, RMS | {"centered": True}, 1 - CENTRED[0], 1 - CENTRED[0] + CENTRED[1]),
]


@backends
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("kind", "settings", "first", "second"), CASES)
def test_two_steps(cpu, scaled, kind, settings, first, second):
    model = Probe(cpu, w=[1.0])
    opt = kind(model, lr=0.1, loss_scale=optim.LossScale() if scaled else None, **settings)
    step(opt, w=[2.0])
    assert model.w.tolist() == pytest.approx([first], rel=1e-14)
    step(opt, w=[-1.0])
    assert model.w.tolist() == pytest.approx([second], rel=1e-14)


@backends
@pytest.mark.parametrize("scaled", [False, True])
def test_scalar_empty_and_matrix_parameters_together(cpu, scaled):
    model = Probe(cpu, scalar=1.0, empty=np.zeros((0, 3)), matrix=np.eye(2))
    opt = optim.SGD(model, lr=0.5, momentum=0.5, loss_scale=optim.LossScale() if scaled else None)
    step(opt, scalar=4.0, empty=np.zeros((0, 3)), matrix=[[1.0, 2.0], [3.0, 4.0]])
    assert model.scalar.item() == -1
    assert model.empty.shape == (0, 3)
    assert model.matrix.tolist() == [[0.5, -1], [-1.5, -1]]


def test_each_parameter_counts_its_own_steps():
    """Adam's first step has the size of lr, whenever it comes."""
    model = Probe(early=0.0, late=0.0)
    opt = optim.Adam(model, lr=0.1, eps=0, unused="skip")
    for _ in range(5):
        step(opt, early=3.0)
    step(opt, early=3.0, late=7.0)
    assert (model.early.item(), model.late.item()) == pytest.approx((-0.6, -0.1), rel=1e-12)
    assert opt.steps == 6
