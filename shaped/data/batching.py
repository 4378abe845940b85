"""Cutting tensors into batches along their first axis."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar, TypeVarTuple, overload

import numpy as np

from shaped import dims
from shaped.dims import describe
from shaped.dtypes import DType, i64
from shaped.errors import ShapeError
from shaped.tensor import arrays, generator
from shaped.tensor.ops.gathering import take
from shaped.tensor.ops.slicing import narrow
from shaped.tensor.patterns import Resized
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import Value, spec_of

T_co = TypeVar("T_co", covariant=True)
B = TypeVar("B", bound=int)
N = TypeVar("N")
R1 = TypeVarTuple("R1")
R2 = TypeVarTuple("R2")
R3 = TypeVarTuple("R3")
E1 = TypeVar("E1", bound=DType)
E2 = TypeVar("E2", bound=DType)
E3 = TypeVar("E3", bound=DType)
D = TypeVar("D")


class Batches(Generic[T_co]):
    """The batches of a data set. Each iteration is one epoch, and shuffles anew."""

    def __init__(self, tensors: Sequence[Value], size: int, shuffle: bool, drop_last: bool) -> None:
        shapes = [spec_of("batches", x).shape for x in tensors]
        if not shapes or not all(
            shape and dims.unify(shape[0], shapes[0][0]) is not None for shape in shapes
        ):
            given = " and ".join(map(describe, shapes)) or "nothing"
            raise ShapeError("batches", f"needs tensors with one first axis, not {given}", *shapes)
        self._size = dims.as_size("batches", size)
        if not size:
            raise ShapeError("batches", "batch_size cannot be 0")
        self._tensors, self._shuffle, self._examples = tensors, shuffle, int(shapes[0][0])
        self._starts = range(0, self._examples - (size - 1 if drop_last else 0), size)

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[T_co]:
        order = _permutation(self._examples) if self._shuffle else None
        for start in self._starts:
            size = dims.resized(self._size, min(self._size, self._examples - start))
            if order is None:
                batch = tuple(narrow(x, 0, start, size) for x in self._tensors)
            else:
                rows = order[start : start + size]
                batch = tuple(
                    take(x, 0, arrays.upload(x._spec.device, rows, i64, (size,)))
                    for x in self._tensors
                )
            yield batch  # type: ignore[misc]


def _permutation(count: int) -> np.ndarray[Any, Any]:
    """A random order. NumPy keeps `RandomState`'s stream fixed, so a seed's order never changes."""
    state = generator.draw(1)
    return np.random.RandomState(divmod(state % 2**64, 2**32)).permutation(count).astype(np.int64)


@overload
def batches(
    a: Tensor[tuple[N, *R1], E1, D],
    /,
    *,
    batch_size: Resized[B],
    shuffle: bool = False,
    drop_last: bool = False,
) -> Batches[tuple[Tensor[tuple[B, *R1], E1, D]]]: ...
@overload
def batches(
    a: Tensor[tuple[N, *R1], E1, D],
    b: Tensor[tuple[N, *R2], E2, D],
    /,
    *,
    batch_size: Resized[B],
    shuffle: bool = False,
    drop_last: bool = False,
) -> Batches[tuple[Tensor[tuple[B, *R1], E1, D], Tensor[tuple[B, *R2], E2, D]]]: ...
@overload
def batches(
    a: Tensor[tuple[N, *R1], E1, D],
    b: Tensor[tuple[N, *R2], E2, D],
    c: Tensor[tuple[N, *R3], E3, D],
    /,
    *,
    batch_size: Resized[B],
    shuffle: bool = False,
    drop_last: bool = False,
) -> Batches[
    tuple[Tensor[tuple[B, *R1], E1, D], Tensor[tuple[B, *R2], E2, D], Tensor[tuple[B, *R3], E3, D]]
]: ...
@overload
def batches(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    /,
    *more: Tensor,
    batch_size: int,
    shuffle: bool = False,
    drop_last: bool = False,
) -> Batches[tuple[Tensor[tuple[int, ...]], ...]]: ...
def batches(
    *tensors: Tensor, batch_size: Any, shuffle: bool = False, drop_last: bool = False
) -> Batches[Any]:
    """Tuples of matching rows from each tensor. Their first axis takes the name of `batch_size`.

    The last batch may be smaller, unless `drop_last` leaves it out.
    """
    return Batches(tensors, batch_size, shuffle, drop_last)
