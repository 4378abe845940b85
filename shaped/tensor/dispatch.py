"""The dispatch point: every op finds its plan, runs it and is recorded here."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

from shaped.shapes.axes import check_limits
from shaped.tensor.plan import Op, Plan
from shaped.tensor.recording import record
from shaped.tensor.value import Value, new, not_a_tensor

_MAX_PLANS = 16_384

_plans: dict[tuple[Any, ...], Plan] = {}
_evicting = threading.RLock()


def apply(op: Op, operands: Sequence[Value], numbers: Sequence[float] = ()) -> Value:
    """Run an op that has one result."""
    key: list[Any] = [op]
    buffers, histories = [], []
    try:
        for x in operands:
            key.append(x._spec)
            buffers.append(x._data)
            histories.append(x._history)
    except AttributeError:
        raise not_a_tensor(op.name, x) from None
    plan = _plans.get(tuple(key)) or _plan(tuple(key))

    kernel = plan.kernel
    if kernel is None:
        data = buffers[0].at(plan.offset)
        buffers.append(data)
    else:
        data = plan.allocators[0]()
        buffers.append(data)
        kernel(buffers, numbers)

    if any(histories) and plan.differentiable[0]:
        return new(data, plan.results[0], record(plan, 0, buffers, key[1:], histories, numbers))
    return new(data, plan.results[0])


def apply_all(
    op: Op,
    operands: Sequence[Value],
    numbers: Sequence[float] = (),
    overwrite: Mapping[int, int] | None = None,
) -> list[Value]:
    """Run an op that has any number of results. All are allocated before the first is written.

    `overwrite` maps a result to the operand whose buffer it takes. That operand must have the
    result's layout, and nothing else may hold its buffer.
    """
    for x in operands:
        if not isinstance(x, Value):
            raise not_a_tensor(op.name, x)
    specs = [x._spec for x in operands]
    buffers = [x._data for x in operands]
    histories = [x._history for x in operands]
    key = (op, *specs)
    plan = _plans.get(key) or _plan(key)

    assert plan.kernel is not None
    for position, allocate in enumerate(plan.allocators):
        reused = overwrite and position in overwrite
        buffers.append(buffers[overwrite[position]] if overwrite and reused else allocate())
    plan.kernel(buffers, numbers)

    results = list(map(new, buffers[len(operands) :], plan.results))
    if any(histories):
        for position, result in enumerate(results):
            if plan.differentiable[position]:
                result._history = record(plan, position, buffers, specs, histories, numbers)
    return results


def _plan(key: tuple[Any, ...]) -> Plan:
    op: Op = key[0]
    plan = op.plan(key[1:])
    for result in plan.results:
        check_limits(op.name, result.shape)
    plan.prepare()
    with _evicting:
        if len(_plans) >= _MAX_PLANS:
            for old in list(_plans)[: _MAX_PLANS // 2]:
                del _plans[old]
        _plans[key] = plan
    return plan
