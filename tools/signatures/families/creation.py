"""The constructors, which are methods of `Device`."""

from collections.abc import Iterator

from tools.signatures.model import DEVICE, Case, Default, Op
from tools.signatures.notation import MAX_RANK, NUMPY_DTYPES, UNKNOWN, L, T, shape


def _filled(variable: str) -> Iterator[Case]:
    """One case for each rank, since one for them all is misread inside another call."""
    shapes = [(shape(L[:rank]),) * 2 for rank in range(MAX_RANK + 1)]
    for given, result in (*shapes, ("Sizes", "Sizes"), ("list[int]", UNKNOWN)):
        yield Case(T(result, variable), shape=given, dtype=f"type[{variable}]")
        yield Case(T(result, "f32"), shape=given, dtype=Default("type[f32]"))


def _tensor() -> Iterator[Case]:
    yield Case(T(UNKNOWN, "E2"), dtype="type[E2]")
    arrays = {f"Numpy_{name}": dtype for name, dtype in {"any": "Any", **NUMPY_DTYPES}.items()}
    for data, dtype in {**arrays, "Data": "Any"}.items():
        yield Case(T(UNKNOWN, dtype), data=data, dtype=Default("None"))


_RANGES = [
    Case(T(["L0"], "N"), size="L0", dtype="type[N]"),
    Case(T(["L0"], "i64"), size="L0", dtype=Default("type[i64]")),
]

OPS = [
    Op("arrays.tensor", list(_tensor()), homes=DEVICE),
    *(Op(f"creation.{op}", list(_filled("E2")), homes=DEVICE) for op in ("zeros", "ones", "full")),
    *(Op(f"creation.{op}", list(_filled("F")), homes=DEVICE) for op in ("uniform", "normal")),
    Op("creation.arange", _RANGES, homes=DEVICE),
]
