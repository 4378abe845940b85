import sys

import pytest

from shaped import Cpu, DtypeError, ShapeError, f64

PROGRAM = """
from shaped import Dim, Floating, Tensor, checked

class Hidden(Dim): ...

type Flipped[X, Y] = Tensor[tuple[Y, X]]
type Tree = Tensor[tuple[Hidden]] | list[Tree]

@checked
def f[N: int, F: Floating](x: Tensor[tuple[N, Hidden], F], y: Flipped[Hidden, N], z: Tensor[tuple[int, ...], F], tree: Tree): ...
"""  # noqa: E501


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters came with Python 3.12")
def test_type_parameters_and_type_statements():
    names = {}
    exec(PROGRAM, names)
    f, x = names["f"], Cpu(native=False).zeros((2, 3))
    f(x, x, x, [x[0], [x[1]]])
    with pytest.raises(ShapeError, match="N is 2 in x"):
        f(x, x[1:], x, [])
    with pytest.raises(DtypeError, match="F is f32 in x"):
        f(x, x, x.astype(f64), [])
    with pytest.raises(ShapeError, match=r"tree\[1\]\[0\] is \(2,\)"):
        f(x, x, x, [x[0], [x[:, 0]]])
