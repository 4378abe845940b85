"""`checked`: tensors inside containers, and annotations that hold none."""

from collections.abc import Callable, Mapping, Sequence
from typing import (
    Annotated,
    Literal,
    NamedTuple,
    NotRequired,
    TypedDict,
    TypeVar,
)

import pytest
from beartype.roar import BeartypeCallHintViolation
from beartype.vale import Is
from typing_extensions import TypeAliasType

from shaped import (
    ShapeError,
    Tensor,
    nn,
)
from tests.checking.operands import BAD, GOOD, Batch, Hidden, Rows, Seq, t, taking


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
