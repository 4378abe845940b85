"""The losses."""

from tools.signatures.model import NN, Floating, Integer, Op
from tools.signatures.notation import UNKNOWN, T, loss_cases

_LABELLED = [
    *loss_cases(["*R"], logits=T(["*R", "A0"]), target=T(["*R"], Integer)),
    *loss_cases("S", logits=T(UNKNOWN), target=T("S", Integer)),
]

OPS = [
    Op("losses.cross_entropy", _LABELLED, Floating, homes=NN),
    Op("losses.mse_loss", loss_cases(prediction=T("S"), target=T("S")), Floating, homes=NN),
]
