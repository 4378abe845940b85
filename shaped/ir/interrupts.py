"""Changes that are made whole or not at all, even if Ctrl-C arrives in the middle.

Python may raise `KeyboardInterrupt` between any two bytecodes, but never inside a built-in
function. So what must not be parted happens inside one built-in call, and the rest can be repeated.
"""

import _signal  # type: ignore[import-not-found]  # `signal` adds enums, at ten times the cost.
import threading
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FrameType
from typing import ParamSpec, TypeAlias, TypeVar, final

from shaped.ir.backend import Kernel
from shaped.ir.memory import Buffer

P = ParamSpec("P")
T = TypeVar("T")

_NAMES = "SIGTERM", "SIGALRM", "SIGUSR1", "SIGINT"
_SIGNALS = [getattr(_signal, name) for name in _NAMES if hasattr(_signal, name)]
"""Those whose handlers commonly raise: to end a job, to time it out, or for Ctrl-C."""

Undo: TypeAlias = Callable[[], object]
"""Puts some state back. It is harmless before the change, and a second time."""


def uninterrupted(work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `work`, and put off the handlers of any signals that arrive until it is over."""
    if threading.get_ident() != threading.main_thread().ident:  # No other thread runs them.
        return work(*args, **kwargs)
    handlers = {n: handler for n in _SIGNALS if callable(handler := _signal.getsignal(n))}
    arrived: dict[int, FrameType | None] = {}
    try:
        for number in handlers:
            _signal.signal(number, arrived.__setitem__)
        return work(*args, **kwargs)
    finally:
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)


def twice_if_need_be(work: Callable[[], object]) -> None:
    """Call `work`, which can be repeated and does not fail. If it is interrupted, call it again."""
    try:
        work()
    except BaseException:
        work()
        raise


@final
class Staged:
    """A built-in kernel that needs Python first: `stage` gives the buffers to run it with."""

    __slots__ = ("run", "stage")

    def __init__(self, stage: Callable[[Sequence[Buffer]], Sequence[Buffer]], run: Kernel) -> None:
        self.stage, self.run = stage, run

    def __call__(self, buffers: Sequence[Buffer], numbers: Sequence[float]) -> None:
        self.run(self.stage(buffers), numbers)


class Change:
    """A change to state, decided by one kernel: before that it is undone, and after it finished."""

    __slots__ = ("_written", "undos")

    def __init__(self) -> None:
        self.undos: list[Undo] = []
        """Whoever changes state on the host first adds here how to put it back."""
        self._written: list[None] = []

    def write(
        self, kernel: Kernel, buffers: Sequence[Buffer], numbers: Sequence[float], in_place: bool
    ) -> None:
        """Run the deciding kernel. If it writes `in_place`, it cannot be left half way."""
        if isinstance(kernel, Staged):
            buffers, kernel = kernel.stage(buffers), kernel.run
        # `extend` both runs the kernel and notes that it has, with no bytecode between the two.
        call = map(kernel, (buffers,), (numbers,))
        if in_place and type(kernel) is not BuiltinFunctionType:
            uninterrupted(self._written.extend, call)
        else:
            self._written.extend(call)

    def make(self, attempt: Callable[[], T], finish: Callable[[], object]) -> T:
        """Call `attempt`, which gets as far as `write`, then `finish`, which can be repeated."""
        try:
            result = attempt()
            self._written.append(None)  # Some changes need no kernel.
            finish()
        except BaseException:
            finish() if self._written else self.undo()
            raise
        return result

    def undo(self) -> None:
        """Put the state on the host back."""
        for undo in reversed(self.undos):
            undo()
