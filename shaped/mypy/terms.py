"""What is known of a value before the program runs.

A term is one of the classes here, a tuple of terms, or a constant such as `3`, `None` or `f32`.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shaped.dims import Dim, Name
from shaped.dtypes import Dtype


@dataclass(frozen=True)
class Size:
    """A dim or an int. Its name is `int` if it has none, and its value None if that is unknown."""

    name: Name
    value: int | None = None


@dataclass(frozen=True)
class Fraction:
    """A float of unknown value."""


@dataclass(frozen=True)
class Operand:
    """A tensor of known rank, with one of some dtypes."""

    shape: tuple[Size, ...]
    dtypes: tuple[Dtype, ...]
    inexact: bool = False
    """Whether it may have other axes or names than these, so that a rehearsal proves nothing."""


@dataclass(frozen=True)
class Call:
    """A function of the library, applied to terms."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    keywords: tuple[tuple[str, object], ...] = ()


@functools.cache
def name_for(identity: str, title: str) -> Name:
    """The dim that stands for a user's class or type variable. Their code is never imported."""
    return type(title, (Dim,), {})


def leaves(term: object) -> Iterator[object]:
    """All that a term is made of, in order."""
    if isinstance(term, Call):
        yield from leaves((term.args, tuple(value for _, value in term.keywords)))
    elif isinstance(term, tuple):
        for part in term:
            yield from leaves(part)
    else:
        yield term
