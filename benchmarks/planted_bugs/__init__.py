"""Forty model-written shape bugs, each with its correct twin, and what catches them.

A case follows `preamble.txt`, and marks its bug as `<<correct|||buggy>>`. `literals.txt` has the
six whose bug is a size, with their sizes written as literals.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import shaped
from shaped.backends.numpy import NumpyBackend
from tools.checkers import Report

FOLDER = Path(__file__).parent
PREAMBLE = (FOLDER / "preamble.txt").read_text()
_CHOICE = re.compile(r"<<(.*?)\|\|\|(.*?)>>")


class Case(NamedTuple):
    title: str
    twin: str
    bug: str | None
    """None if the library gives no way to write it."""


class Objections(NamedTuple):
    """Who objects to a program."""

    mypy: bool
    plugin: bool
    running: bool


class Outcome(NamedTuple):
    twin: Objections
    bug: Objections | None


def cases(name: str) -> dict[int, Case]:
    found = {}
    for text in (FOLDER / f"{name}.txt").read_text().split("### ")[1:]:
        heading, _, body = text.partition("\n")
        number, _, title = heading.partition(" ")
        twin, bug = _CHOICE.sub(r"\1", body), _CHOICE.sub(r"\2", body)
        found[int(number)] = Case(title, twin, None if bug == twin else bug)
    return found


def measure(
    cases: dict[int, Case], folder: Path, mypy: Callable[..., Report]
) -> dict[int, Outcome]:
    programs = {f"twin{number}": case.twin for number, case in cases.items()}
    programs |= {f"bug{number}": case.bug for number, case in cases.items() if case.bug}
    paths = [folder / f"{name}.py" for name in programs]
    for path in paths:
        path.write_text(PREAMBLE + programs[path.stem])
    alone, helped = ({name for name, _ in mypy(paths, plugin=flag)} for flag in (False, True))
    found = {
        name: Objections(name in alone, name in helped, _raises(text))
        for name, text in programs.items()
    }
    return {number: Outcome(found[f"twin{number}"], found.get(f"bug{number}")) for number in cases}


def _raises(program: str) -> bool:
    scope = {"__name__": "planted"}
    exec(PREAMBLE, scope)
    # A second device takes the GPU's place, so that mixing devices needs none.
    scope["Cuda"] = lambda: shaped.Device(NumpyBackend(None))
    try:
        exec(program, scope)
    except (shaped.ShapedError, TypeError):
        return True
    return False
