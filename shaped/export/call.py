"""`Call`: one op of a model, as a converter sees it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from shaped.dtypes import Dtype
from shaped.export.graph import Graph, Source, Wire
from shaped.export.recording import Step
from shaped.export.varying import Probes, Sizes, fixed
from shaped.shapes.axes import find
from shaped.tensor.lifting import Pointwise


class Call:
    """An op with its operands. What depends on a dynamic dim cannot be used as a constant."""

    def __init__(
        self,
        steps: Sequence[Step],
        probes: Probes,
        inputs: Sequence[Wire],
        makers: "Sequence[Call | None]",
    ) -> None:
        self._steps, self._probes = steps, probes
        self.name = steps[0].name
        self.inputs = tuple(inputs)
        """The arguments that are tensors."""
        self.makers = tuple(makers)
        """For each input, the call that it is a result of, if there is one."""
        self.numbers: tuple[Any, ...] = self.each(lambda step: step.numbers)
        """The arguments that are Python numbers."""
        self.dtypes = tuple(spec.dtype for spec in steps[0].specs[len(inputs) :])
        """Of each result."""
        self.shapes: tuple[Sizes, ...] = self.each(
            lambda step: tuple(spec.shape for spec in step.specs[len(inputs) :])
        )
        """Of each result."""

    @property
    def dtype(self) -> Dtype:
        """Of the first result."""
        return self.dtypes[0]

    @property
    def shape(self) -> Sizes:
        """Of the first result."""
        return self.shapes[0]

    @functools.cached_property
    def args(self) -> Any:
        """The settings that the op was planned with."""
        return self.each(lambda step: step.args)

    @functools.cached_property
    def primitive(self) -> Any:
        """The work that a backend was given, or None for a view."""
        return self.each(lambda step: step.primitive)

    @property
    def formula(self) -> Pointwise | None:
        """What makes the op, if it is a pointwise one."""
        first = self.args[0] if self.args else None
        return first if isinstance(first, Pointwise) else None

    def axis(self, position: int = 0) -> int:
        """Which axis of the first operand one of the settings selects."""
        found = self.each(lambda step: find(step.name, step.specs[0].shape, step.args[position]))
        return int(fixed(found))

    def each(self, read: Callable[[Step], object]) -> Any:
        """What `read` gives in each run, merged."""
        return self._probes.merge([read(step) for step in self._steps])


Converted: TypeAlias = Source | list[Source] | None
Converter: TypeAlias = Callable[[Graph, Call], Converted]
"""Adds an op's nodes, and gives its result or a list of them. None leaves it to the next one."""
