"""Comparisons, logic and selection."""

import numpy as np

from shaped.dims import One
from shaped.dtypes import DType, Number, bool_, f64
from shaped.errors import DtypeError, ShapeError
from shaped.testing.case import Case, Data, Sample
from shaped.testing.samples import Batch, Hidden, binary, unary

CASES = [
    binary("eq", np.equal, takes=DType),
    binary("ne", np.not_equal, takes=DType),
    binary("lt", np.less, takes=Number),
    binary("le", np.less_equal, takes=Number),
    binary("gt", np.greater, takes=Number),
    binary("ge", np.greater_equal, takes=Number),
    binary("logical_and", np.logical_and, takes=bool_),
    binary("logical_or", np.logical_or, takes=bool_),
    binary("logical_xor", np.logical_xor, takes=bool_),
    unary("logical_not", np.logical_not, takes=bool_),
    unary("isnan", np.isnan),
    unary("isinf", np.isinf),
    unary("isfinite", np.isfinite),
    Case(
        "where",
        np.where,
        [
            Sample(Data.mask(Batch(3), 37), Data(3, Hidden(37)), Data(3, 37)).gives(
                Batch(3), Hidden(37)
            ),
            Sample(Data.mask(37), Data(3, One()), Data(3, 37)).gives(3, 37),
            Sample(Data.mask(3, 37), Data(37), 0.5),
            Sample(Data.mask(3, 37), -1, Data(3, 37)),
            Sample(Data.mask(), Data(), Data()),
            Sample(Data.mask(0), Data(0), Data(0)),
            Sample(
                Data.of([True, False], bool_), Data.of([1, np.nan]), Data.of([np.inf, 2])
            ).slopes([1, 0], [0, 1]),
            Sample(Data(3), Data(3), Data(3)).raises(DtypeError, "needs a bool_ condition"),
            Sample(Data.mask(3), Data(3), Data(3, dtype=f64)).raises(DtypeError, "dtypes differ"),
            Sample(Data.mask(3), 1, 0).raises(TypeError, "must be a tensor, which gives the dtype"),
            Sample(Data.mask(4), Data(3), Data(3)).raises(ShapeError, "do not match"),
        ],
        takes=DType,
        special=True,
    ),
    Case(
        "masked_fill",
        lambda x, mask, value: np.where(mask, x.dtype.type(value), x),
        [
            Sample(Data(Batch(3), 37), Data.mask(3, Hidden(37)), 1).gives(Batch(3), Hidden(37)),
            Sample(Data(3, 37), Data.mask(37), -np.inf),
            Sample(Data(), Data.mask(), 0.5),
            Sample(Data(0, 3), Data.mask(3), 0.5),
            Sample(Data(3), Data.mask(2, 3), 0).raises(ShapeError, "masked_fill: "),
            Sample(Data(3), Data(3), 0).raises(DtypeError, "needs a bool_"),
        ],
        takes=DType,
        special=True,
    ),
]
