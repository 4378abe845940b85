"""What a weight file holds, whatever its format."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from shaped.errors import CheckpointError
from shaped.tensor.filling import pieces

Array: TypeAlias = NDArray[Any]

TRAINING = "shaped.checkpoint"
"""The metadata key of a training checkpoint. It and a slash begin all entries but the model's."""

_CHUNK_BYTES = 1 << 19


class Entry(NamedTuple):
    """An array in a file. Its values are read only when asked for, and never all at once."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    """None for a type that cannot be loaded."""
    dtype_name: str
    open: Callable[[], AbstractContextManager[IO[bytes]]]
    """A stream that stands at the first element."""
    column_major: bool = False

    def chunks(self, target: Array) -> Iterator[tuple[Array, Array]]:
        """Small parts of `target`, which has this shape, each with the values that belong there."""
        assert self.dtype is not None
        with self.open() as stream:
            limit = _CHUNK_BYTES // self.dtype.itemsize
            for part in pieces(target.T if self.column_major else target, limit):
                nbytes = part.size * self.dtype.itemsize
                raw = stream.read(nbytes)
                if len(raw) < nbytes:
                    raise CheckpointError("the file ends before its values do")
                yield part, np.frombuffer(raw, self.dtype).reshape(part.shape)


class Contents(NamedTuple):
    """A file's table of contents."""

    entries: dict[str, Entry]
    metadata: dict[str, str]


def of_model(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """The entries, without any training state."""
    return {name: x for name, x in entries.items() if not name.startswith(f"{TRAINING}/")}


class Stored(NamedTuple):
    """An array to be written. It is fetched when its turn comes, so only one is held at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[], Array]


def is_shape(sizes: object) -> bool:
    """Whether a file's claim is a shape, and a short enough one to multiply out quickly."""
    if not isinstance(sizes, list | tuple) or len(sizes) > 64:
        return False
    return all(type(size) is int and 0 <= size < 2**63 for size in sizes)


def brief(claim: object) -> str:
    """Text from a file, made fit for a message."""
    text = claim if isinstance(claim, str) and claim.isprintable() and claim else repr(claim)
    return text if len(text) <= 200 else f"{text[:200]}..."
