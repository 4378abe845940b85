import asyncio
import dataclasses
import gc
import inspect
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    Self,
    TypedDict,
    TypeVar,
    TypeVarTuple,
    no_type_check,
)

import pytest
from beartype.roar import BeartypeCallHintViolation
from beartype.vale import Is
from typing_extensions import TypeAliasType

from shaped import (
    Cpu,
    Device,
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
    jit,
    nn,
)
from shaped.backends.numpy import NumpyBackend


class Batch(Dim): ...


class Seq(Dim): ...


class Hidden(Dim): ...


class Elsewhere(Device["Elsewhere"]): ...


A, B, D, S = TypeVar("A"), TypeVar("B"), TypeVar("D"), TypeVar("S")
F = TypeVar("F", bound=Floating)
R = TypeVarTuple("R")
Rows = Tensor[tuple[Batch, Hidden]]
CPU, ELSEWHERE = Cpu(native=False), Elsewhere(NumpyBackend(None))


def t(*shape, dtype=f32, device=CPU):
    return device.zeros(shape, dtype)


def taking(*hints, result=Any, **options):
    """A checked function of `a`, `b` and `c`, which returns its keyword argument `gives`."""

    def f(a=None, b=None, c=None, *, gives=None):
        return gives

    f.__annotations__ = {**dict(zip("abc", hints, strict=False)), "return": result}
    return checked(f, **options)


GOOD, BAD = t(Batch(2), Hidden(3)), t(Batch(2), Seq(3))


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


class Pair(NamedTuple):
    count: int
    rows: Rows


class Tree(NamedTuple):
    rows: Rows
    branches: "list[Tree]"


class Record(TypedDict):
    rows: Rows
    note: NotRequired[str]


@pytest.mark.parametrize(
    ("hint", "holding", "path"),
    [
        (Rows | None, lambda x: x, "b"),
        (Rows | float, lambda x: x, "b"),
        (tuple[int, Rows], lambda x: (1, x), "b[1]"),
        (tuple[Rows, ...], lambda x: (GOOD, GOOD, x), "b[2]"),
        (list[Rows], lambda x: [*[GOOD] * 50, x], "b[50]"),
        (Sequence[Rows] | Rows, lambda x: [x], "b[0]"),
        (dict[str, Rows], lambda x: {"k": GOOD, "v": x}, "b['v']"),
        (
            Mapping[int, list[tuple[Rows, Rows] | None]],
            lambda x: {7: [None, (GOOD, x)]},
            "b[7][1][1]",
        ),
        (Pair, lambda x: Pair(1, x), "b.rows"),
        (Tree, lambda x: Tree(GOOD, [Tree(x, [])]), "b.branches[0].rows"),
        (Record, lambda x: {"rows": x}, "b['rows']"),
        (Annotated[Rows, "a note"], lambda x: x, "b"),
        (TypeAliasType("Many", list[Rows]), lambda x: [x], "b[0]"),
        (TypeVar("T", bound=Rows), lambda x: x, "b"),
    ],
)
def test_tensors_are_found_in_containers(hint, holding, path):
    f = taking(Rows, hint)
    f(GOOD, holding(GOOD))
    for wrong in BAD, t(Batch(5), Hidden(3)):
        with pytest.raises(ShapeError) as caught:
            f(GOOD, holding(wrong))
        assert f": {path} is (Batch=" in str(caught.value)


@pytest.mark.parametrize(
    ("hint", "value", "wording"),
    [
        (Rows, GOOD.numpy(), "a is of type ndarray, not a Tensor"),
        (Tensor, None, "a is None, not a Tensor"),
        (nn.Parameter[tuple[Batch, Hidden]], GOOD, "not a Parameter"),
        (list[Rows], (GOOD,), "a is of type tuple, not a list"),
        (Sequence[Rows], GOOD, "not a Sequence"),
        (tuple[Rows, Rows], (GOOD,), "a has 1 items, not 2"),
        (Record, {}, "a has no key 'rows'"),
        (Rows | float, "text", "a is of type str"),
    ],
    ids=str,
)
def test_a_wrong_structure_is_a_type_error(hint, value, wording):
    with pytest.raises(TypeError, match=wording):
        taking(hint)(value)


def test_a_union_takes_the_member_that_agrees_with_earlier_arguments():
    f = taking(Rows, Rows | Tensor[tuple[Hidden, Batch]] | float | None)
    for other in t(2, 3), t(3, 2), 0.5, None:
        f(GOOD, other)
    with pytest.raises(ShapeError):
        f(GOOD, t(3, 3))


@pytest.mark.parametrize(
    ("hint", "right", "wrong"),
    [
        (int, 3, "3"),
        (float, 3, "3"),
        (Literal["mean", "sum"], "sum", "avg"),
        (list[float], [1], ["1"]),
        (Callable[[Rows], Rows], abs, 3),
        (tuple[Rows, str], (GOOD, ""), (GOOD, 3)),
        (Annotated[Rows, Is[lambda x: x.size > 0]], GOOD, t(0, 3)),
        (Hidden, Hidden(3), Seq(3)),
    ],
    ids=str,
)
def test_other_annotations_go_to_beartype(hint, right, wrong):
    f = taking(hint)
    f(right)
    with pytest.raises(BeartypeCallHintViolation, match=r"(?i)f: a"):
        f(wrong)


def test_a_verdict_is_not_reused_for_a_value_that_only_looks_the_same():
    parameter = nn.Parameter(GOOD)
    for hint, right, wrong in [
        (nn.Parameter[tuple[Batch, Hidden]], parameter, GOOD),
        (Pair, Pair(1, GOOD), Pair(1, BAD)),
        (Annotated[int, Is[lambda n: n > 0]] | None, 1, 0),
    ]:
        for f, key in (taking(hint), "a"), (taking(result=hint), "gives"):
            f(**{key: right})
            with pytest.raises((TypeError, ShapeError, BeartypeCallHintViolation)):
                f(**{key: wrong})


def test_with_jit_on_either_side():
    @checked
    class Model(nn.Module):
        @jit
        def forward(self, x: Rows) -> Rows:
            return x + 1

    @jit
    @checked
    def inner(x: Rows) -> Rows:
        return x + 1

    for f in Model(), inner:
        for _ in range(2):
            assert f(GOOD).sum().item() == 6
        with pytest.raises(ShapeError, match="x is"):
            f(BAD)


def test_every_kind_of_parameter():
    @checked
    def f(a: Rows, /, b: Rows = BAD, *more: Rows, c: Rows = GOOD, plain=None, **rest: Rows): ...

    f(GOOD)
    f(GOOD, GOOD, GOOD, c=GOOD, plain=BAD, a=GOOD)
    calls = {
        "a": lambda: f(BAD),
        "b": lambda: f(GOOD, b=BAD),
        r"more\[1\]": lambda: f(GOOD, GOOD, GOOD, BAD),
        "c": lambda: f(GOOD, c=BAD),
        "extra": lambda: f(GOOD, extra=BAD),
    }
    for path, call in calls.items():
        with pytest.raises(ShapeError, match=f"f: {path} is"):
            call()
    with pytest.raises(TypeError, match="missing 1 required"):
        f()


def test_a_module_class_has_all_its_methods_checked():
    @checked
    class Model(nn.Module):
        def __init__(self, size: Hidden) -> None:
            self.scale = nn.Parameter(t(size))

        def forward(self, x: Rows) -> Rows:
            return x * self.scale

        @classmethod
        def like(cls, x: Rows) -> Self:
            return cls(x.shape[1])

        @staticmethod
        def other(x: Rows) -> "Model":
            return Model(Hidden(3))

        @property
        def wrong(self) -> Rows:
            return BAD

        @no_type_check
        def unchecked(self, x: Rows) -> Rows:
            return x

    model = Model.like(GOOD).other(GOOD)
    assert model(GOOD).shape == (2, 3)
    assert model.unchecked(BAD) is BAD
    assert list(model.parameters()) == ["scale"]
    for method in model, model.forward_mut, model.try_forward, Model.like, model.other:
        with pytest.raises(ShapeError, match=r"^Model\.\w+: x is"):
            method(BAD)
    with pytest.raises(ShapeError, match="the result"):
        _ = model.wrong
    with pytest.raises(BeartypeCallHintViolation):
        Model(3)


def test_a_dataclass_has_its_fields_checked_against_each_other():
    @checked
    @dataclasses.dataclass(frozen=True)
    class Example:
        x: Rows
        y: Tensor[tuple[Batch], i64]

    assert Example(GOOD, t(2, dtype=i64)).x is GOOD
    with pytest.raises(ShapeError, match="Batch is 2 in x"):
        Example(GOOD, t(5, dtype=i64))


def test_a_method_keeps_its_own_options_inside_a_checked_class():
    @checked
    class Cache:
        @checked(resized=(Batch,))
        def join(self, a: Rows, b: Rows) -> int:
            return len(a) + len(b)

    assert Cache().join(GOOD, t(5, 3)) == 7


def test_string_annotations_see_local_names():
    class Local(Dim): ...

    @checked
    def f(x: "Tensor[tuple[Local]]", y: list["Tensor[tuple[Local]]"]) -> "Later":
        return Later(1)

    f(t(Local(2)), [t(2)])
    with pytest.raises(ShapeError, match=r"y\[0\] is \(3,\), not \(Local,\)"):
        f(t(Local(2)), [t(3)])


class Later(Dim): ...


def test_an_annotation_that_cannot_be_read_warns_and_the_others_are_checked():
    f = taking("OnlyForMypy", Rows)
    with pytest.warns(RuntimeWarning, match="annotation of a is not checked.*OnlyForMypy"):
        f(1, GOOD)
    with pytest.raises(ShapeError):
        f(1, BAD)


def test_coroutines_and_generators():
    @checked
    async def later(x: Rows, y) -> Rows:
        return y

    @checked
    def rows(x: Rows) -> Iterator[Tensor[tuple[Hidden]]]:
        yield from x

    assert inspect.iscoroutinefunction(later)
    assert asyncio.run(later(GOOD, GOOD)) is GOOD
    with pytest.raises(ShapeError, match="the result"):
        asyncio.run(later(GOOD, BAD))
    assert len(list(rows(GOOD))) == 2
    with pytest.raises(ShapeError):
        rows(BAD)


def test_no_tensor_is_kept_alive():
    x = t(2, 3)

    @checked
    def f(a: "Rows") -> None: ...

    f(x)
    alive = weakref.ref(x)
    del x
    gc.collect()
    assert alive() is None


def test_misuse():
    with pytest.raises(TypeError, match=r"such as \(Height,\)"):
        checked(resized=Seq)
    with pytest.raises(TypeError, match="takes a function or a class, not tuple"):
        checked((Seq,))


def test_the_environment_turns_it_off(monkeypatch):
    def f(x: Rows): ...

    assert checked(f) is not f
    monkeypatch.setenv("SHAPED_CHECKED", "0")
    assert checked(f) is f
    assert checked(resized=(Seq,))(f) is f


def test_checking_tensors_imports_neither_library():
    program = """
import sys, shaped
@shaped.checked
def f(x: shaped.Tensor[tuple[int]] | None, n: int) -> float: return 1
f(shaped.Cpu(native=False).zeros((3,)), 2)
print([name for name in ("beartype", "jaxtyping") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


class TestCheck:
    x = t(Batch(2), 5, Hidden(3))

    @pytest.mark.parametrize(
        "dims",
        [(Batch, Seq, Hidden(3)), (2, Seq(5), int), (..., Hidden), (Batch, ...), (2, 5, ..., 3)],
    )
    def test_it_returns_the_tensor_itself(self, dims):
        assert self.x.check(*dims) is self.x

    @pytest.mark.parametrize(
        ("dims", "wording"),
        [
            ((Batch, 5, Hidden(4)), "is (Batch=2, 5, Hidden=3), not (Batch, 5, Hidden=4)"),
            ((Batch, 5, Seq(3)), "not (Batch, 5, Seq=3)"),
            ((..., Batch), "not (..., Batch)"),
            ((Batch, Hidden), "its rank is 3, and must be 2"),
            ((..., 5, ...), "at most one ..."),
            (((2, 5, 3),), "a size must be an int, not (2, 5, 3)"),
            (([2, 5, 3],), "a size must be an int"),
        ],
    )
    def test_it_says_what_differs(self, dims, wording):
        self.x.check(Batch, 5, Hidden(3))
        with pytest.raises(ShapeError) as caught:
            self.x.check(*dims)
        assert wording in str(caught.value)
