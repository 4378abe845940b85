"""What all optimizers share: checking gradients, keeping state, and applying an update whole."""

import math
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, TypeAlias

from shaped.dtypes import compute_type
from shaped.errors import TapeError
from shaped.nn.module import Module
from shaped.nn.parameter import Buffer, Parameter, Variable, owns_memory
from shaped.optim import fused
from shaped.result import Result, attempt
from shaped.tensor.dispatch import apply_all
from shaped.tensor.gradients import Gradients
from shaped.tensor.ops import conversion, creation
from shaped.tensor.value import Value

Unused: TypeAlias = Literal["raise", "skip"]
"""What to do about a parameter that has no gradient."""


class State(NamedTuple):
    """What an optimizer remembers of one parameter. Half-precision ones get f32 tensors."""

    steps: int
    tensors: tuple[Buffer, ...]


class Optimizer(ABC):
    """Updates the parameters of one model, apart from frozen ones. `lr` may be changed at will."""

    def __init__(self, model: Module, /, *, lr: float, unused: Unused = "raise") -> None:
        if not isinstance(model, Module):
            raise TypeError(
                f"{type(self).__name__}: takes the model itself, not {type(model).__name__}"
            )
        if not model.parameters():
            raise ValueError(f"{type(self).__name__}: the model has no parameters")
        self.model = model
        self.lr = lr
        self._unused = _validate(unused)
        self._states: dict[Parameter, State] = {}

    @property
    def lr(self) -> float:
        """The learning rate."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self._lr = self._bounded("lr", value)

    @abstractmethod
    def _formula(self) -> tuple[fused.Update, int]:
        """The update, and how many state tensors it keeps for each parameter."""

    @abstractmethod
    def _numbers(self, step: int) -> tuple[float, ...]:
        """The formula's numbers at a parameter's `step`, which is 1 for the first."""

    def update(self, grads: Gradients, /, *, unused: Unused | None = None) -> None:
        """Take one step. It is applied to every parameter, or, if this raises, to none.

        A gradient that is missing, stale or partial is a `TapeError`. With `unused="skip"`, a
        parameter that has no gradient is left as it is.
        """
        gradients = self._checked(grads, _validate(unused or self._unused))
        if not gradients:
            return
        formula, count = self._formula()
        states = [self._state(parameter, count) for parameter in gradients]
        steps = sorted({state.steps for state in states})
        rows = [self._numbers(taken + 1) for taken in steps]

        operands: list[Value] = []
        targets: list[Variable] = []
        overwrite = {}
        for (parameter, gradient), state in zip(gradients.items(), states, strict=True):
            for variable in (parameter, *state.tensors):
                if owns_memory(variable):
                    overwrite[len(targets)] = len(operands)
                targets.append(variable)
                operands += (variable, gradient) if variable is parameter else (variable,)
        op = fused.update(formula, len(rows[0]), *[steps.index(state.steps) for state in states])
        results = apply_all(op, operands, [n for row in rows for n in row], overwrite)

        for variable, result in zip(targets, results, strict=True):
            variable._rebind(result._data, variable._spec)
        for parameter, state in zip(gradients, states, strict=True):
            self._states[parameter] = State(state.steps + 1, state.tensors)

    def try_update(self, grads: Gradients, /, *, unused: Unused | None = None) -> Result[None]:
        """`update`, returning a device failure as an `Err`. Nothing has changed then."""
        return attempt(self.update, grads, unused=unused)

    def _checked(self, grads: Gradients, unused: Unused) -> dict[Parameter, Value]:
        """The gradient of each parameter that is to be updated."""
        if not isinstance(grads, Gradients):
            raise TypeError(
                f"update: takes what loss.backward() returns, not {type(grads).__name__}"
            )
        stale, gradients = grads._stale(), {}
        for path, parameter in self.model.parameters().items():
            if parameter._frozen:
                continue
            mark = parameter._mark
            if mark in stale:
                raise TapeError(
                    f"update: {path} has changed since its gradient was computed. "
                    "Compute the loss and its gradients again."
                )
            if grads._is_partial(mark):
                raise TapeError(
                    f"update: {path} reached the loss off the tape, so its gradient would be "
                    "partial. Compute that term inside `with model.training():`, or detach() it."
                )
            if mark in grads._values:
                gradients[parameter] = grads._values[mark]
            elif unused == "raise":
                raise TapeError(
                    f"update: {path} has no gradient, since the loss does not depend on it. "
                    'If that is meant, freeze() its module, or pass unused="skip".'
                )
        return gradients

    def _state(self, parameter: Parameter, count: int) -> State:
        """The parameter's state, on its present device and in its present precision."""
        spec, state = parameter._spec, self._states.get(parameter)
        device, dtype = spec.device, compute_type(spec.dtype)
        if state is None or len(state.tensors) != count:
            zeros = (creation.zeros(device, spec.shape, dtype) for _ in range(count))
            return State(0, tuple(map(Buffer, zeros)))  # type: ignore[arg-type]
        if any(x._spec.device is not device or x._spec.dtype is not dtype for x in state.tensors):
            moved = (conversion.astype(conversion.to(x, device), dtype) for x in state.tensors)
            return State(state.steps, tuple(map(Buffer, moved)))  # type: ignore[arg-type]
        return state

    def _bounded(self, name: str, value: float, below: float = math.inf) -> float:
        if not 0 <= value < below:
            raise ValueError(
                f"{type(self).__name__}: {name} must lie in [0, {below}), not at {value}"
            )
        return float(value)


def _validate(unused: Unused) -> Unused:
    if unused not in ("raise", "skip"):
        raise ValueError(f'unused is "raise" or "skip", not {unused!r}')
    return unused
