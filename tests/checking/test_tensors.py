"""`checked`: one tensor against its annotation, and against the others."""

from typing import (
    Any,
    Literal,
    TypeVar,
)

import pytest
from typing_extensions import TypeAliasType

from shaped import (
    Cpu,
    DeviceMismatch,
    Dim,
    DtypeError,
    Floating,
    Integer,
    One,
    Prod,
    ShapeError,
    Sum,
    Tensor,
    checked,
    f16,
    f32,
    f64,
    i64,
)
from tests.checking.operands import (
    ELSEWHERE,
    A,
    B,
    Batch,
    D,
    F,
    Hidden,
    R,
    S,
    Seq,
    t,
    taking,
)


@pytest.mark.parametrize(
    ("shape", "fits", "misfits"),
    [
        (tuple[Batch, Hidden], [(Batch(2), Hidden(3)), (2, 3)], [(Hidden(3), Batch(2)), (2,)]),
        (tuple[()], [()], [(1,)]),
        (tuple[int, int], [(Batch(2), 0)], [(1,), (1, 1, 1)]),
        (tuple[int, ...], [(), (Batch(2), 3)], []),
        (tuple[Seq, ...], [(), (Seq(2), 2)], [(Batch(2),), (2, 3)]),
        (tuple[Literal[3], Literal[1, 2]], [(3, 1), (Seq(3), 2)], [(4, 1), (3, 3)]),
        (tuple[Seq, Seq], [(Seq(2), Seq(2))], [(Seq(2), Seq(3))]),
        (tuple[A, A], [(Seq(2), 2)], [(2, 3), (Seq(2), Batch(2))]),
        (tuple[*R, Hidden], [(3,), (Batch(1), 2, Hidden(3))], [(), (Hidden(3), Batch(1))]),
        (tuple[Batch, *tuple[int, ...], Hidden], [(1, 2), (1, Seq(2), 3)], [(1,), (Seq(1), 2)]),
        (tuple[One, Seq | One], [(One(), One()), (1, Seq(5))], [(2, 1), (1, Batch(1))]),
        (tuple[Batch], [(Batch(1),)], [(One(),)]),
        (tuple[Batch] | tuple[Batch, Seq], [(2,), (2, Seq(3))], [(), (2, Hidden(3))]),
        (tuple[Prod[Batch, Seq]], [(Prod[Batch, Seq](6),), (6,)], [(Prod[Seq, Batch](6),)]),
        (tuple[A, B, Sum[A, B], Prod[A, Literal[2]]], [(2, 3, 5, 4)], [(2, 3, 6, 4), (2, 3, 5, 5)]),
        (tuple[TypeVar("H", bound=Hidden)], [(Hidden(2),), (2,)], [(Seq(2),)]),
        (tuple[TypeVar("N", bound=Dim), Dim], [(Seq(2), Batch(3)), (2, 3)], []),
        (tuple[TypeVar("I", bound=Seq), TypeVar("J", bound=Seq)], [(Seq(2), Seq(3))], []),
        (tuple[Prod], [(Prod[Batch, Seq](6),), (6,)], [(Seq(6),)]),
        (tuple[TypeVar("C", Seq, Batch)], [(Seq(2),), (Batch(2),)], [(Hidden(2),)]),
        (
            TypeAliasType("Pair", tuple[B, A], type_params=(A, B))[Seq, Batch],
            [(2, Seq(3))],
            [(Seq(2), 3)],
        ),
    ],
    ids=str,
)
def test_shapes(shape, fits, misfits):
    f = taking(Tensor[shape])
    for _ in range(2):  # The second time, verdicts are remembered.
        for dims in fits:
            f(t(*dims))
        for dims in misfits:
            with pytest.raises(ShapeError, match=r"^taking.*f: a is \(|^f: a is \("):
                f(t(*dims))


def test_the_error_names_the_argument_both_shapes_and_where_the_size_was_bound():
    @checked
    def attend(q: Tensor[tuple[Batch, Seq]], k: Tensor[tuple[Batch, Seq]]) -> None: ...

    with pytest.raises(ShapeError) as caught:
        attend(t(Batch(32), Seq(8)), k=t(Batch(16), Seq(8)))
    assert str(caught.value) == (
        "attend: k is (Batch=16, Seq=8), not (Batch, Seq): "
        "Batch is 32 in q, which is (Batch=32, Seq=8)"
    )


def test_dtypes():
    taking(Tensor[Any, Floating], Tensor[Any, f32 | Integer])(t(dtype=f16), t(dtype=i64))
    with pytest.raises(DtypeError, match="a is f64, not f32"):
        taking(Tensor[Any, f32])(t(dtype=f64))
    with pytest.raises(DtypeError, match="a is i64, not F: F stands for Floating"):
        taking(Tensor[Any, F])(t(dtype=i64))
    with pytest.raises(DtypeError, match="b is f64, not F: F is f32 in a"):
        taking(Tensor[Any, F], Tensor[Any, F])(t(), t(dtype=f64))


def test_devices():
    same = taking(Tensor[Any, Any, D], Tensor[Any, Any, D])
    same(t(), t(device=Cpu(native=False, threads=1)))
    with pytest.raises(DeviceMismatch, match=r"b is on Elsewhere\(\), not D: D is Cpu"):
        same(t(), t(device=ELSEWHERE))
    with pytest.raises(DeviceMismatch, match=r"a is on Elsewhere\(\), not Cpu"):
        taking(Tensor[Any, Any, Cpu])(t(device=ELSEWHERE))


@pytest.mark.parametrize("shape", [S, tuple[*R], tuple[A]], ids=str)
def test_a_variable_binds_the_result(shape):
    f = taking(Tensor[shape], result=Tensor[shape])
    f(t(Seq(4)), gives=t(4))
    for wrong in t(Seq(3)), t(Batch(4)):
        with pytest.raises(ShapeError, match=r"the result is .* in a, which is \(Seq=4,\)"):
            f(t(Seq(4)), gives=wrong)


def test_a_name_does_not_bind_the_size_of_the_result():
    f = taking(Tensor[tuple[Seq]], result=Tensor[tuple[Seq]])
    f(t(Seq(4)), gives=t(Seq(3)))
    with pytest.raises(ShapeError, match=r"the result is \(Batch=4,\), not \(Seq,\)"):
        f(t(Seq(4)), gives=t(Batch(4)))


def test_a_variable_takes_the_first_name_that_it_meets():
    with pytest.raises(ShapeError, match="A is Seq=2 in b"):
        taking(*[Tensor[tuple[A]]] * 3)(t(2), t(Seq(2)), t(Batch(2)))


@pytest.mark.parametrize(
    ("shape", "resized"), [(tuple[Batch, Seq], Seq), (tuple[A, B], Seq), (tuple[A, B], B), (S, Seq)]
)
def test_resized_frees_one_name_and_no_other(shape, resized):
    f = taking(Tensor[shape], Tensor[shape], resized=(resized,))
    f(t(Batch(2), Seq(3)), t(Batch(2), Seq(9)))
    for wrong in t(Batch(5), Seq(3)), t(Batch(2), Hidden(3)):
        with pytest.raises(ShapeError):
            f(t(Batch(2), Seq(3)), wrong)
