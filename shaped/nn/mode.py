"""What `training()` has turned on, in this thread."""

import threading
from collections.abc import Iterable

from shaped.autodiff.marks import Mark


class _Mode(threading.local):
    traced: frozenset[Mark] = frozenset()
    stochastic: frozenset[int] = frozenset()
    """The ids of the modules that use dropout and batch statistics."""


current = _Mode()


class Training:
    """A block that traces some parameters, and sets some modules' mode."""

    def __init__(self, marks: Iterable[Mark], modules: Iterable[object], stochastic: bool) -> None:
        self._marks = frozenset(marks)
        self._modules = list(modules)  # Held, so that no other object can take their ids.
        self._stochastic = stochastic
        self._before: list[tuple[frozenset[Mark], frozenset[int]]] = []

    def __enter__(self) -> None:
        traced, stochastic = current.traced, current.stochastic
        self._before.append((traced, stochastic))
        ids = set(map(id, self._modules))
        current.traced = traced | self._marks
        current.stochastic = stochastic | ids if self._stochastic else stochastic - ids

    def __exit__(self, *exception: object) -> None:
        current.traced, current.stochastic = self._before.pop()
