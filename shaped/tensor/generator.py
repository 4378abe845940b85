"""The random state. It is one number, shared by every device and thread."""

import operator
import os
import threading

from shaped.formulas.random import GAMMA, signed

_lock = threading.RLock()
_state = signed(int.from_bytes(os.urandom(8)))


def seed(value: int, /) -> None:
    """Restart the random numbers. One seed gives the same weights and masks on every device."""
    global _state
    with _lock:
        _state = signed(operator.index(value))


def draw(count: int) -> int:
    """Set aside the next `count` random numbers, and return the state that they start from."""
    global _state
    with _lock:
        start, _state = _state, signed(_state + count * GAMMA)
    return start
