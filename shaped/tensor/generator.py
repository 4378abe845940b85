"""The random state. It is one number, shared by every device and thread."""

import functools
import operator
import os
import threading
from collections.abc import Callable

from shaped.formulas.random import GAMMA, signed
from shaped.tensor.observing import Undo, live

_lock = threading.RLock()
_state = signed(int.from_bytes(os.urandom(8)))


def seed(value: int, /) -> None:
    """Restart the random numbers. One seed gives the same weights and masks on every device."""
    state = signed(operator.index(value))
    live(functools.partial(_move, lambda _: state))


def draw(count: int) -> int:
    """Set aside the next `count` random numbers, and return the state that they start from."""
    numbers, _ = live(functools.partial(_move, lambda state: signed(state + count * GAMMA)))
    return numbers[0]  # type: ignore[return-value]


def _move(change: Callable[[int], int]) -> tuple[tuple[int], Undo]:
    global _state
    with _lock:
        start, _state = _state, change(_state)
    return (start,), lambda: _move(lambda _: start)
