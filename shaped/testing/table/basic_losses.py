"""Cross-entropy and squared error."""

from typing import Any

import numpy as np

from shaped.dims import One
from shaped.dtypes import f32, i32, i64
from shaped.errors import DtypeError, ShapeError
from shaped.testing.case import Case, Data, Sample
from shaped.testing.samples import Batch, Hidden, Seq
from shaped.testing.trial import Array

B, S, H = Batch(3), Seq(2), Hidden(19)
_LOGITS, _LABELS = Data(B, H), Data.index(B, below=19)


def _reduced(loss: Array, reduction: str, count: Any) -> Any:
    return loss if reduction == "none" else loss.sum() / (count if reduction == "mean" else 1)


def _cross_entropy(
    x: Array,
    target: Array,
    ignore_index: int = -100,
    label_smoothing: float = 0,
    reduction: str = "mean",
) -> Any:
    surprise = np.logaddexp.reduce(x, -1, keepdims=True) - x
    kept = target != ignore_index
    loss = np.take_along_axis(surprise, np.where(kept, target, 0)[..., None], -1)[..., 0]
    if label_smoothing:
        loss = (1 - label_smoothing) * loss + label_smoothing * surprise.mean(-1)
    return _reduced(np.where(kept, loss, 0), reduction, kept.sum())


CASES = [
    Case(
        "nn.cross_entropy",
        _cross_entropy,
        [
            Sample(_LOGITS, _LABELS).gives(),
            Sample(_LOGITS, _LABELS, label_smoothing=0.2, reduction="sum"),
            Sample(Data(B, S, H), Data.index(3, 2, below=19, dtype=i32), reduction="none").gives(
                B, S
            ),
            Sample(Data.of([[1, 2], [3, 0.5]]), Data.of([-100, 1], i64), label_smoothing=0.2),
            Sample(_LOGITS, Data.of([4, 0, 4], i64), ignore_index=4),
            Sample(Data.of([[-781, 890, -np.inf]], traced=False), Data.of([0], i64)),
            Sample(Data.of([[0, 0, -np.inf]]), Data.of([0], i64)).slopes([[-0.5, 0.5, 0]]),
            Sample(Data(5), Data.index(below=5)),
            Sample(Data(0, 5), Data.index(0, below=5), reduction="sum"),
            Sample(_LOGITS, Data.of([0, 19, 0], i64)).raises(IndexError, "index 19 is out of"),
            Sample(_LOGITS, Data.index(H, below=3)).raises(ShapeError, "an axis of classes"),
            Sample(_LOGITS, Data(B, dtype=f32)).raises(DtypeError, "needs an integer target"),
            Sample(_LOGITS, _LABELS, reduction="avg").raises(ValueError, "not 'avg'"),
        ],
    ),
    Case(
        "nn.mse_loss",
        lambda a, b, reduction="mean": _reduced((a - b) ** 2, reduction, a.size),
        [
            Sample(_LOGITS, _LOGITS).gives(),
            Sample(_LOGITS, _LOGITS, reduction="sum"),
            Sample(_LOGITS, Data(3, 19), reduction="none").gives(B, H),
            Sample(Data(), Data()),
            Sample(Data(0), Data(0), reduction="sum"),
            Sample(Data(B, One()), Data(B)).raises(ShapeError, "squeeze(-1)"),
        ],
    ),
]
