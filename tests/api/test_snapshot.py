"""The public API is what snapshot.txt says, and all of it is documented."""

import pkgutil
from pathlib import Path

import pytest

from tools.reference import promises, surface, unlisted

SNAPSHOT = Path(__file__).with_name("snapshot.txt").read_text("utf-8")


def test_no_promise_is_broken():
    assert promises.broken(SNAPSHOT) == []


def test_nothing_is_public_by_accident():
    new = set(promises.snapshot().splitlines()) - set(SNAPSHOT.splitlines())
    assert not new, "If these are to be kept for good, run `make generate`."


@pytest.mark.parametrize("namespace", surface.NAMESPACES)
def test_everything_has_a_docstring(namespace):
    entries = surface.entries(namespace)
    methods = [x for entry in entries for x in entry.members if x.parameters is not None]
    assert [x.path for x in entries + methods if not x.doc and not x.name.startswith("__")] == []


def test_what_is_unlisted_still_exists():
    for path in unlisted.CONSTRUCTORS:
        assert isinstance(pkgutil.resolve_name(path), type)
    for path in unlisted.MEMBERS:
        owner, _, name = path.rpartition(".")
        assert any(name in surface.declared(x) for x in pkgutil.resolve_name(owner).__mro__), path


@pytest.mark.parametrize(
    ("old", "new", "is_kept"),
    [
        ("f(a, b=1)", "f(a, b=1, c=2, *, d=3)", True),
        ("f(a, /)", "f(b, /)", True),
        ("f(a, /, *, b)", "f(a, b=0)", True),
        ("C is A", "C(x) is B A", True),
        ("f(a)", "f(b)", False),
        ("f(a)", "f(a, /)", False),
        ("f(a, b)", "f(b, a)", False),
        ("f(a)", "f(a, b)", False),
        ("f(a=1)", "f(a)", False),
        ("f(a=1)", "f(a=2)", False),
        ("f(a, *rest)", "f(a, b=0, *rest)", False),
        ("f(**options)", "f(*, a=0)", False),
        ("f()", "f", False),
        ("C is A", "C is B", False),
    ],
)
def test_what_counts_as_a_break(old, new, is_kept):
    assert promises.keeps(old, new) == is_kept


def test_a_name_that_is_gone_is_a_break():
    old = "#\nshaped.relu(x, /)\nshaped.gone(x)\nshaped.nn.Linear.parameters()"
    assert promises.broken(old) == ["shaped.gone(x)"]
