"""The run-time check of `a >> b`: what one layer gives against what the next one takes."""

from typing import TypeAlias

from shaped import dims
from shaped.errors import ShapeError

Port: TypeAlias = tuple[int | None, ...]
"""What is known of a tensor's last axes. None is an axis of any size, and () is nothing known."""


def connect(given: Port, taken: Port, taker: str) -> None:
    """Raise if a tensor whose last axes are `given` cannot be what `taker` takes."""
    for a, b in zip(reversed(given), reversed(taken), strict=False):
        if a is not None and b is not None and dims.unify(a, b) is None:
            problem = f"{taker} takes {_describe(taken)}, and is given {_describe(given)}"
            raise ShapeError(">>", problem)


def _describe(port: Port) -> str:
    return f"(..., {', '.join('_' if dim is None else dims.describe_dim(dim) for dim in port)})"
