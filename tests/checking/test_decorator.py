"""`checked` on each kind of function, method and class."""

import asyncio
import dataclasses
import gc
import inspect
import subprocess
import sys
import weakref
from collections.abc import Iterator
from typing import (
    Self,
    no_type_check,
)

import pytest
from beartype.roar import BeartypeCallHintViolation

from shaped import (
    Dim,
    ShapeError,
    Tensor,
    checked,
    i64,
    jit,
    nn,
)
from tests.checking.operands import (
    BAD,
    GOOD,
    Batch,
    Hidden,
    Rows,
    Seq,
    t,
    taking,
)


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
