"""The dispatch point: every op finds its plan, runs it and is recorded here."""

import threading
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from shaped.autodiff.tape import History
from shaped.ir.memory import Buffer
from shaped.shapes.axes import check_limits
from shaped.tensor.observing import active as observers
from shaped.tensor.observing import observer
from shaped.tensor.plan import Op, Plan
from shaped.tensor.recording import record
from shaped.tensor.value import Value, new, not_a_tensor

_MAX_PLANS = 16_384

_plans: dict[tuple[Any, ...], Plan] = {}
_evicting = threading.RLock()


def apply(op: Op, operands: Sequence[Value], numbers: Sequence[float] = ()) -> Value:
    """Run an op that has one result. This is the hot path, so its common cases are spelled out."""
    key: tuple[Any, ...]
    try:
        if len(operands) == 1:
            (x,) = operands
            key, buffers, histories = (op, x._spec), [x._data], [x._history]
        elif len(operands) == 2:
            x, y = operands
            key, buffers = (op, x._spec, y._spec), [x._data, y._data]
            histories = [x._history, y._history]
        else:
            key, buffers, histories = _unpacked(op, operands)
    except AttributeError:
        key, buffers, histories = _unpacked(op, operands)
    plan = (observers and observer().planned(op, key[1:])) or _plans.get(key) or _plan(key)

    kernel = plan.kernel
    if kernel is None:
        data = buffers[0].at(plan.offset)
        buffers.append(data)
    else:
        data = plan.allocators[0]()
        buffers.append(data)
        kernel(buffers, numbers)

    if observers:
        observer().ran(op, plan, key[1:], buffers, numbers)
        data = buffers[-1]
    if any(histories) and plan.differentiable[0]:
        return new(data, plan.results[0], record(plan, 0, buffers, key[1:], histories, numbers))
    return new(data, plan.results[0])


def apply_all(
    op: Op,
    operands: Sequence[Value],
    numbers: Sequence[float] = (),
    overwrite: Mapping[int, int] = MappingProxyType({}),
) -> list[Value]:
    """Run an op that has any number of results. All are allocated before the first is written.

    `overwrite` maps a result to the operand whose buffer it takes. That operand must have the
    result's layout, and nothing else may hold its buffer.
    """
    key, buffers, histories = _unpacked(op, operands)
    plan = (observers and observer().planned(op, key[1:])) or _plans.get(key) or _plan(key)

    assert plan.kernel is not None
    for position, allocate in enumerate(plan.allocators):
        buffers.append(buffers[overwrite[position]] if position in overwrite else allocate())
    plan.kernel(buffers, numbers)
    if observers:
        observer().ran(op, plan, key[1:], buffers, numbers)

    results = list(map(new, buffers[len(operands) :], plan.results))
    if any(histories):
        for position, result in enumerate(results):
            if plan.differentiable[position]:
                result._history = record(plan, position, buffers, key[1:], histories, numbers)
    return results


def _unpacked(
    op: Op, operands: Sequence[Value]
) -> tuple[tuple[Any, ...], list[Buffer], list[History]]:
    """The key of the op's plan, and the operands' buffers and histories."""
    key: list[Any] = [op]
    buffers, histories = [], []
    for x in operands:
        if not isinstance(x, Value):
            raise not_a_tensor(op.name, x) from None
        key.append(x._spec)
        buffers.append(x._data)
        histories.append(x._history)
    return tuple(key), buffers, histories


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
