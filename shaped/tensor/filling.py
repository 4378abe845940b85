"""Writing host data to a new buffer in small pieces, so that no second copy of it is ever held."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaped.backends.host import HostBackend, view
from shaped.ir.memory import Buffer
from shaped.tensor.spec import Spec


def filled(spec: Spec, fill: Callable[[NDArray[Any]], None]) -> Buffer:
    """A buffer for a dense `spec`, which `fill` writes as an array: in place, on the host."""
    backend, layout = spec.device.backend, spec.layout
    data = backend.pool.allocate(layout.nbytes)
    if isinstance(backend, HostBackend):
        fill(view(data, layout))
    else:
        fill(array := np.empty(layout.sizes, spec.dtype.type))
        backend.upload(array, data)
    return data


def pieces(array: NDArray[Any], limit: int) -> Iterator[NDArray[Any]]:
    """Views of at most `limit` elements, which cover `array` in row-major order."""
    if array.size <= limit:
        yield array
    elif rows := limit // math.prod(array.shape[1:]):
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        for row in array:
            yield from pieces(row, limit)
