"""One op that updates every parameter, so that an update is applied whole or not at all."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from shaped.dtypes import f64
from shaped.ir import expr
from shaped.ir.primitives import Map, Program, Ref, Step
from shaped.ir.scalar import Scalar, number
from shaped.tensor.plan import Plan, Specs, operation
from shaped.tensor.spec import Spec, common_device
from shaped.tensor.sweep import elements

Update: TypeAlias = Callable[..., Sequence[Scalar]]
"""From a parameter, its gradient, its state and some numbers, the new parameter and state."""


@operation
def update(specs: Specs, formula: Update, numbers: int, *rows: int) -> Plan:
    """The operands are each parameter in turn, followed by its gradient and its state.

    The run-time numbers are rows of `numbers` each, and `rows` says which one a parameter reads.
    """
    device, width = common_device("update", specs), len(specs) // len(rows)
    results: list[Spec] = []
    steps = []
    for first, row in zip(range(0, len(specs), width), rows, strict=True):
        parameter, _, *state = inputs = specs[first : first + width]
        outputs = [Spec(x.shape, x.dtype, device) for x in (parameter, *state)]
        values = formula(*elements(inputs), *(number(i, parameter.dtype) for i in range(numbers)))
        work = Map(
            parameter.layout.sizes,
            expr.inline([value.expr for value in values]),
            inputs=tuple(x.layout for x in inputs),
            outputs=tuple(y.layout for y in outputs),
            numbers=(f64,) * numbers,
            name=formula.__name__,
        )
        written = len(specs) + len(results)
        slots = (*range(first, first + width), *range(written, written + len(outputs)))
        steps.append(
            Step(work, tuple(map(Ref, slots)), tuple(range(row * numbers, (row + 1) * numbers)))
        )
        results += outputs
    return Plan(tuple(results), Program(tuple(steps), independent=True))
