"""The tensors inside a model's arguments and results, and the names that they get in a file."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shaped.errors import ExportError
from shaped.tensor.value import Value, not_a_tensor


class Arguments:
    """The positional arguments of one call. What is not a tensor is passed as it is."""

    def __init__(self, op: str, model: Callable[..., object], example: object) -> None:
        if not callable(model):
            raise TypeError(f"{op}: expected a module or a function, not {type(model).__name__}")
        self._given = example if type(example) is tuple else (example,)
        self.tensors: dict[str, Value] = {}
        for parameter, argument in zip(_parameter_names(model), self._given, strict=False):
            for name, leaf in _leaves(parameter, argument):
                if isinstance(leaf, Value):
                    self.tensors[_fresh(name, self.tensors)] = leaf
                elif hasattr(leaf, "__array__") and not isinstance(leaf, np.generic):
                    raise not_a_tensor(op, leaf)

    def holding(self, tensors: Iterator[Value]) -> tuple[Any, ...]:
        """The same arguments, with other tensors in the places of `self.tensors`."""
        return tuple(_rebuilt(argument, tensors) for argument in self._given)


def results(returned: object) -> dict[str, Value]:
    """The tensors that a model returned: `output`, `output.0`, or a dict's or named tuple's own."""
    is_keyed = isinstance(returned, dict) or hasattr(returned, "_fields")
    found: dict[str, Value] = {}
    for name, leaf in _leaves("" if is_keyed else "output", returned):
        if isinstance(leaf, Value):
            found[_fresh(name or "output", found)] = leaf
        elif leaf is not None:
            raise ExportError(f"the model's {name} is {type(leaf).__name__}, not a tensor")
    if not found:
        raise ExportError("the model returns no tensor")
    return found


def _parameter_names(model: Callable[..., object]) -> Iterator[str]:
    try:
        parameters = [*inspect.signature(getattr(model, "forward", model)).parameters.values()]
    except (TypeError, ValueError):
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(names, (f"input.{i}" for i in itertools.count(len(names))))


def _fresh(name: str, taken: dict[str, Value]) -> str:
    if name in taken:
        raise ExportError(f"two tensors would be named {name!r}")
    return name


def _leaves(name: str, holder: Any) -> Iterator[tuple[str, object]]:
    if isinstance(holder, dict):
        members = [*holder.items()]
    elif isinstance(holder, tuple | list):
        members = [*zip(getattr(holder, "_fields", itertools.count()), holder, strict=False)]
    else:
        yield name, holder
        return
    for key, member in members:
        yield from _leaves(f"{name}.{key}" if name else str(key), member)


def _rebuilt(holder: Any, tensors: Iterator[Value]) -> object:
    if isinstance(holder, dict):
        return {key: _rebuilt(member, tensors) for key, member in holder.items()}
    if isinstance(holder, tuple | list):
        members = [_rebuilt(member, tensors) for member in holder]
        return getattr(holder, "_make", type(holder))(members)
    return next(tensors) if isinstance(holder, Value) else holder
