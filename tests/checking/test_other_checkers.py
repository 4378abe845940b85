# ruff: noqa: F722, F821
import asyncio
import copy
import importlib
import pickle
import subprocess
import sys
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

import jaxtyping
import numpy as np
import pytest
from beartype import beartype
from beartype.roar import BeartypeCallHintParamViolation, BeartypeCallHintReturnViolation
from jaxtyping import Float, Shaped, TypeCheckError, jaxtyped

import shaped
from shaped import Cpu, Dim, DtypeError, Floating, ShapeError, Tensor, checked, f32, f64, nn


class Batch(Dim): ...


class Hidden(Dim): ...


S, F = TypeVar("S"), TypeVar("F", bound=Floating)
Rows = Tensor[tuple[Batch, Hidden]]
DECORATORS = {
    "jaxtyped": (jaxtyped(typechecker=beartype), TypeCheckError),
    "checked": (checked, shaped.ShapedError),
}


def t(*shape, dtype=f32):
    return Cpu(native=False).zeros(shape, dtype)


@pytest.fixture(params=DECORATORS)
def checker(request):
    return DECORATORS[request.param]


class TestTheAlias:
    def test_isinstance(self):
        assert isinstance(t(Batch(2), 3), Rows)
        assert not isinstance(t(Hidden(2), 3), Rows)
        assert not isinstance(t(2, dtype=f64), Tensor[Any, f32])
        assert not isinstance(np.zeros((2, 3)), Rows)

    def test_it_is_an_ordinary_generic_alias(self):
        assert issubclass(get_origin(Rows), Tensor)
        assert get_args(Rows)[0] == tuple[Batch, Hidden]
        assert Rows == Tensor[tuple[Batch, Hidden]] != Tensor[tuple[Hidden, Batch]]
        assert pickle.loads(pickle.dumps(Rows)) == copy.deepcopy(Rows) == Rows
        assert "Tensor[tuple[" in repr(Rows)

    def test_variables_can_be_substituted(self):
        (inner,) = get_args(list[Tensor[S, F]][tuple[Batch], f64])
        assert inner == Tensor[tuple[Batch], f64]
        assert isinstance(t(2, dtype=f64), inner)
        assert not isinstance(t(2), inner)

    def test_a_quoted_part_is_evaluated(self):
        @checked
        def f(x: Tensor[tuple["Batch"], "f64"]) -> None: ...

        assert get_args(get_type_hints(f)["x"])[:2] == (tuple[Batch], f64)
        f(t(2, dtype=f64))
        with pytest.raises(ShapeError):
            f(t(Hidden(2), dtype=f64))

    def test_subclasses_and_calls_use_the_real_class(self):
        class Gain(nn.Parameter[tuple[Hidden]]): ...

        assert Gain.__bases__ == (nn.Parameter,)
        made = nn.Parameter[tuple[Hidden]](t(Hidden(3)))
        assert type(made) is nn.Parameter
        assert isinstance(made, nn.Parameter[tuple[Hidden]])
        assert not isinstance(made, nn.Parameter[tuple[Batch]])


def test_plain_beartype_checks_shapes():
    @beartype
    def f(x: Rows, y: list[Tensor[tuple[Literal[3]], F]] | None = None) -> Tensor[tuple[Hidden]]:
        return x[0] if len(x) > 1 else x

    f(t(Batch(2), Hidden(3)), [t(3)])
    f(nn.Parameter(t(2, 3)))
    with pytest.raises(BeartypeCallHintParamViolation, match=r"\(Hidden=2, 3\), not \(Batch, Hi"):
        f(t(Hidden(2), 3))
    with pytest.raises(BeartypeCallHintParamViolation):
        f(t(2, 3), [t(4)])
    with pytest.raises(BeartypeCallHintReturnViolation):
        f(t(1, 3))


def test_axis_names_bind_across_arguments_and_the_result(checker):
    decorate, error = checker

    @decorate
    def f(x: Float[Tensor, "b h"], w: Float[Tensor, "h o"], n: int) -> Float[Tensor, "b*{n} o"]:
        return t(2 * len(x), w.shape[1])

    assert f(t(2, 3), t(3, 4), 2).shape == (4, 4)
    assert f(t(Batch(5), Hidden(6)), t(6, 1), n=2).shape == (10, 1)
    for args in (t(2, 3), t(4, 4), 2), (t(2), t(2, 4), 2), (t(2, 3), t(3, 4), 3):
        with pytest.raises(error):
            f(*args)


@pytest.mark.parametrize(
    ("name", "families"),
    {
        "f16": "Float16 Float Inexact Real Num",
        "bf16": "BFloat16 Float Inexact Real Num",
        "f32": "Float32 Float Inexact Real Num",
        "f64": "Float64 Float Inexact Real Num",
        "i8": "Int8 Int Integer Real Num",
        "i16": "Int16 Int Integer Real Num",
        "i32": "Int32 Int Integer Real Num",
        "i64": "Int64 Int Integer Real Num",
        "u8": "UInt8 UInt Integer Real Num",
        "bool_": "Bool",
    }.items(),
)
def test_every_dtype(checker, name, families):
    decorate, error = checker
    x = t(2, dtype=getattr(shaped, name))
    for family in {"Float", "Float32", "Int", "Int64", "UInt", "Bool", "Num", *families.split()}:

        def f(x):
            return x

        f.__annotations__ = {"x": getattr(jaxtyping, family)[Tensor, "n"]}
        if family in families.split():
            assert decorate(f)(x) is x
        else:
            with pytest.raises(DtypeError if decorate is checked else error):
                decorate(f)(x)


def test_both_notations_at_once(checker):
    decorate, error = checker

    @decorate
    def f(x: Float[Rows, "n n"]) -> None: ...

    f(t(Batch(2), Hidden(2)))
    for wrong in t(Batch(2), Hidden(3)), t(Hidden(2), Batch(2)):
        with pytest.raises(error):
            f(wrong)


def test_checked_looks_at_every_member_and_at_other_libraries_arrays():
    @checked
    def f(x: Shaped[np.ndarray, "n"], rest: list[Float[Tensor, "n"]]) -> None: ...

    f(np.zeros(2), [t(2)] * 9)
    with pytest.raises(ShapeError, match=r"rest\[9\] is \(3,\), not Float\[Tensor, 'n'\]"):
        f(np.zeros(2), [t(2)] * 9 + [t(3)])


def test_a_coroutine_binds_axis_names():
    @checked
    async def f(x: Float[Tensor, "n"], y) -> Float[Tensor, "n"]:
        return y

    assert asyncio.run(f(t(2), t(2))).shape == (2,)
    with pytest.raises(ShapeError, match="the result"):
        asyncio.run(f(t(2), t(3)))


MODEL = """
from __future__ import annotations
from jaxtyping import Float
from shaped import Dim, Tensor, nn

class Batch(Dim): ...
class Hidden(Dim): ...

class Model(nn.Module):
    def __init__(self) -> None:
        self.layer = nn.Linear(Hidden(3), Hidden(3))

    def forward(self, x: Tensor[tuple[Batch, Hidden]]) -> Tensor[tuple[Batch, Hidden]]:
        return self.layer(x)

def square(x: Float[Tensor, "n n"]) -> None: ...
"""


@pytest.mark.parametrize("typechecker", ["beartype.beartype", "shaped.checked"])
def test_the_import_hook_of_jaxtyping(tmp_path, monkeypatch, typechecker):
    (tmp_path / "hooked.py").write_text(MODEL)
    monkeypatch.syspath_prepend(tmp_path)
    with jaxtyping.install_import_hook("hooked", typechecker):
        hooked = importlib.import_module("hooked")
    del sys.modules["hooked"]
    assert hooked.Model()(t(2, 3)).shape == (2, 3)
    hooked.square(t(2, 2))
    with pytest.raises(TypeCheckError):
        hooked.Model()(t(4, 2, 3))
    with pytest.raises(TypeCheckError):
        hooked.square(t(2, 3))


def test_the_import_hook_of_beartype(tmp_path):
    (tmp_path / "hooked.py").write_text(MODEL)
    program = f"""
import sys; sys.path.append({str(tmp_path)!r})
import beartype.claw, beartype.roar, shaped
beartype.claw.beartype_package("hooked")
import hooked
zeros = shaped.Cpu(native=False).zeros
model = hooked.Model()
for function, shape in (model, (2, 3)), (model, (4, 2, 3)), (hooked.square, (2, 3)):
    try:
        function(zeros(shape))
        print("passed")
    except beartype.roar.BeartypeCallHintParamViolation:
        print("refused")
"""
    said = subprocess.check_output([sys.executable, "-W", "error", "-c", program], text=True)
    assert said.split() == ["passed", "refused", "refused"]
