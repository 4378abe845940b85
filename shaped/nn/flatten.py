"""The step from images or signals to rows of features."""

import math
from typing import Any, cast, overload

from shaped import dims
from shaped.errors import ShapeError
from shaped.nn.module import Layer
from shaped.nn.ports import Batched, Declared, Port, Spatial, describe
from shaped.nn.typevars import D, F, N, Out, R
from shaped.shapes.regrouping import label
from shaped.tensor.ops.views import regrouped
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import spec_of


class Flatten(Layer[Batched, tuple[Out]]):
    """Merges all axes but the first into one, which is named `into`. A size given is checked."""

    @overload
    def __init__(self: "Flatten[int]", /) -> None: ...
    @overload
    def __init__(self, into: type[Out] | Out, /) -> None: ...
    def __init__(self, into: Any = int, /) -> None:
        self.into = into if dims.is_name(into) else dims.as_size("Flatten", into)

    def forward(self, x: Tensor[tuple[N, *R], F, D], /) -> Tensor[tuple[N, Out], F, D]:
        """(Batch, ...) to (Batch, Out)."""
        shape = spec_of("Flatten", x).shape
        if len(shape) < 2:
            problem = f"needs a batch axis and more, not {dims.describe(shape)}"
            raise ShapeError("Flatten", problem, shape)
        flat = label("Flatten", shape, math.prod(shape[1:]), self.into)
        return cast("Tensor[tuple[N, Out], F, D]", regrouped(x, (shape[0], flat)))

    def _connect(self, given: Port) -> Port:
        if not isinstance(self.into, int):
            return (Declared(dims.as_name(self.into)),)
        channels = given[0] if Spatial in given else None
        if isinstance(channels, int) and channels and self.into % channels:
            problem = f"{describe(given)} cannot be flattened into {dims.describe_dim(self.into)}"
            raise ShapeError(">>", problem)
        return (self.into,)
