"""Elementwise arithmetic."""

import numpy as np

from shaped.dtypes import Number, i32, u8
from shaped.errors import DtypeError
from shaped.testing.case import Case, Data, Sample
from shaped.testing.samples import Batch, Hidden, binary, unary

_TIES = Sample(Data.of([1, 2, 3]), Data.of([2, 2, 2]))
_AROUND = Data.of([-2, -1, 0, 1, 2])

CASES = [
    binary("atan2", np.arctan2),
    binary(
        "add",
        np.add,
        Sample(Data(3), 0.5).only(i32).raises(DtypeError, "0.5 is not a value of i32"),
        Sample(Data(3), 256).only(u8).raises(DtypeError, "256 is not a value of u8"),
        takes=Number,
    ),
    binary("sub", np.subtract, takes=Number),
    binary("mul", np.multiply, takes=Number),
    binary("div", np.divide, low=0.25),
    binary("floor_divide", np.floor_divide, takes=Number),
    binary("remainder", np.remainder, takes=Number),
    binary("maximum", np.maximum, _TIES.slopes([0, 0.5, 1], [1, 0.5, 0]), takes=Number),
    binary("minimum", np.minimum, _TIES.slopes([1, 0.5, 0], [0, 0.5, 1]), takes=Number),
    unary("neg", np.negative, takes=Number),
    binary(
        "pow",
        np.power,
        Sample(Data.of([0, 0, 0]), Data.of([0, 1, 2])).slopes([0, 1, 0], [0, 0, 0]),
        Sample(Data(19), 5),
        Sample(Data(19, low=0.25), -0.5),
        low=0.25,
    ),
    unary("pow/whole", np.power, Sample(Data(19), 2.0), Sample(Data(19), 4), args=(3,)),
    Case(
        "clamp",
        lambda x, min=None, max=None: np.clip(x, min, max),
        [
            Sample(Data(Batch(3), Hidden(37)), 0, 1).gives(Batch(3), Hidden(37)),
            Sample(_AROUND, -1, 1).slopes([0, 1, 1, 1, 0]),
            Sample(_AROUND, min=0).slopes([0, 0, 1, 1, 1]),
            Sample(_AROUND, max=0).slopes([1, 1, 1, 0, 0]),
            Sample(_AROUND, 1, -1),
            Sample(Data(3, 37), Data(37, high=0), Data(3, 37, low=0)),
            Sample(Data(), 0, 1),
            Sample(Data(0), 0, 1),
            Sample(Data(3)).raises(TypeError, "give min, max or both"),
        ],
        takes=Number,
        special=True,
    ),
]
