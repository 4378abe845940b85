"""Indexing by tensors."""

import numpy as np

from shaped.dtypes import DType, f32, i32, i64, u8
from shaped.errors import DtypeError, ShapeError
from shaped.testing.case import Case, Data, Sample
from shaped.testing.samples import Batch, Hidden, Seq

B, S, H = Batch(3), Seq(4), Hidden(19)
_TABLE = Data(B, H)

CASES = [
    Case(
        "pick",
        lambda x, axis, i: np.take_along_axis(x, np.expand_dims(i, axis), axis).squeeze(axis),
        [
            Sample(_TABLE, Batch, Data.index(19, below=3)).gives(H),
            Sample(_TABLE, Hidden, Data.index(B, below=19, dtype=i32)).gives(B),
            Sample(Data(5), 0, Data.index(below=5)).gives(),
            Sample(Data(0, 3), 1, Data.index(0, below=3)),
            Sample(_TABLE, 1, Data.of([0, 19, 0], i64)).raises(IndexError, "index 19 is out of"),
            Sample(_TABLE, 1, Data.of([0, -1, 0], i64)).raises(IndexError, "index -1 is out of"),
            Sample(_TABLE, 1, Data.index(Seq(3), below=2)).raises(ShapeError, "outside axis 1"),
            Sample(_TABLE, 1, Data(3, dtype=f32)).raises(DtypeError, "needs an integer index"),
        ],
        takes=DType,
    ),
    Case(
        "gather",
        lambda x, axis, i: np.take_along_axis(x, i, axis),
        [
            Sample(_TABLE, Hidden, Data.index(3, Seq(21), below=19)).gives(B, Seq(21)),
            Sample(_TABLE, 0, Data.index(S, H, below=3, dtype=u8)).gives(S, H),
            Sample(_TABLE, 1, Data.index(3, 0, below=19)),
            Sample(Data(3), 0, Data.of([2**32], i64)).raises(IndexError, "index 4294967296 is"),
            Sample(_TABLE, 1, Data.index(3, below=2)).raises(ShapeError, "needs the rank of"),
            Sample(Data(0), 0, Data.of([0], i64)).raises(IndexError, "is empty"),
        ],
        takes=DType,
    ),
    Case(
        "take",
        lambda x, axis, i: x.take(i, axis),
        [
            Sample(_TABLE, Batch, Data.index(2, S, below=3)).gives(2, S, H),
            Sample(_TABLE, -1, Data.index(S, below=19)).gives(B, S),
            Sample(_TABLE, 0, Data.index(below=3)).gives(H),
            Sample(_TABLE, 0, Data.index(0, below=3)),
            Sample(_TABLE, 0, Data.of([3], i64)).raises(IndexError, "take: index 3 is out of"),
        ],
        takes=DType,
    ),
]
