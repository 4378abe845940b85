"""Running a model at several sizes of its dynamic dims, to learn what depends on them."""

import contextlib
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from shaped import dims
from shaped.dims import Dim, Name, Prod
from shaped.errors import BadIndex, ExportError, OutOfMemory
from shaped.export.nesting import Arguments
from shaped.export.recording import Step, Trace, record
from shaped.export.varying import Probes
from shaped.tensor import arrays
from shaped.tensor.value import Value

Dynamic: TypeAlias = (
    type[Dim] | Iterable[type[Dim]] | Mapping[type[Dim], tuple[int, int] | tuple[int, int, int]]
)
"""Dim names, or for each its least and greatest size, with the usual one between if it is given."""

_MIDDLE, _LARGE = 13, 67
"""Sizes that are tried whatever the example's is. They are prime, so that rounding shows."""
_CLOSER = 8, 10, 24, 30, 50, 101, 251, 1009
"""Sizes that are tried when a size seems to come from a rounded quotient."""
_FARTHEST = 10_000
"""The largest size that is tried unasked."""


class Span(NamedTuple):
    """The sizes that a dynamic dim may take. `most` is None if the user gave no range."""

    least: int
    usual: int
    most: int | None


class Survey:
    """The traces of one model at many sizes. They have one outline, and the example's is first."""

    def __init__(
        self, op: str, model: Callable[..., object], example: object, dynamic: Dynamic
    ) -> None:
        self._model, self.arguments = model, Arguments(op, model, example)
        ranges = _ranges(op, dynamic)
        self._example = {name: self._size_in_example(name) for name in ranges}
        self.spans = {name: _span(op, name, ranges[name], self._example[name]) for name in ranges}
        first = record(model, self.arguments, self.arguments.tensors.values())
        self._runs: dict[tuple[int, ...], Trace | Exception] = {(*self._example.values(),): first}
        self._outline = first.outline()

        self._steps: dict[Name, int] = {}
        self._vary_together({name: self._vary(name) for name in ranges})

    @property
    def traces(self) -> list[Trace]:
        """The runs that the model accepted."""
        return [run for run in self._runs.values() if isinstance(run, Trace)]

    @property
    def probes(self) -> Probes:
        """The sizes of those runs."""
        sizes = (key for key, run in self._runs.items() if isinstance(run, Trace))
        return Probes(tuple(name.__name__ for name in self.spans), tuple(sizes))

    def look_closer(self, names: Collection[str]) -> None:
        """Try more sizes, and larger ones, which tell `n // 3` from `int(0.34 * n)`."""
        for name in self.spans:
            if name.__name__ in names:
                self._try_near(name, *_CLOSER)

    def _size_in_example(self, name: Name) -> int:
        shapes = {label: x._spec.shape for label, x in self.arguments.tensors.items()}
        sizes = {int(dim) for shape in shapes.values() for dim in shape if type(dim) is name}
        if len(sizes) != 1:
            shown = ", ".join(f"{label} {dims.describe(shape)}" for label, shape in shapes.items())
            problem, fix = ("several sizes", "rename") if sizes else ("no axis", "named")
            raise ExportError(
                f"the dynamic dim {name.__name__} has {problem} in the example: {shown}. Use {fix}."
            )
        return sizes.pop()

    def _vary(self, name: Name) -> list[int]:
        """Change one dim alone, and give the other sizes that the model takes."""
        size, (least, _, most) = self._example[name], self.spans[name]
        # A model may take only every so-many-th size, as one that cuts an image in patches does.
        steps = sorted({*range(1, 9), *(n for n in range(9, size + 1) if size % n == 0)})
        taken = (n for n in steps if self._takes(name, size + n) or self._takes(name, size - n))
        self._steps[name] = step = next(taken, 1)
        self._try_near(name, size - step, size + 2 * step, least, size // 2, _MIDDLE)
        self._try_near(name, max(_LARGE, size * 3 // 2 + 1))
        self._try_near(name, *self._clipping_sizes(name))

        for end in () if most is None else (least, most):
            failure = self._run({name: end})
            if failure is not None and not isinstance(failure, OutOfMemory):
                raise _fails(name, end, failure, "which is in its range") from failure
        runs = self._along(name)
        others = sorted(n for n, run in runs.items() if isinstance(run, Trace) and n != size)
        for other, run in runs.items():
            if len(others) < 2 and isinstance(run, Exception):
                raise _fails(name, other, run, f"so its size of {size} is baked in") from run
        return others

    def _takes(self, name: Name, size: int) -> bool:
        least, _, most = self.spans[name]
        return least <= size <= (size if most is None else most) and not self._run({name: size})

    def _try_near(self, name: Name, *aims: int) -> None:
        size, step = self._example[name], self._steps[name]
        for aim in aims:
            self._takes(name, size + math.ceil((aim - size) / step) * step)

    def _along(self, name: Name) -> dict[int, Trace | Exception]:
        """The runs in which the other dims have the example's sizes."""
        runs = ((dict(zip(self.spans, key, strict=True)), run) for key, run in self._runs.items())
        return {at[name]: run for at, run in runs if at == self._example | {name: at[name]}}

    def _clipping_sizes(self, name: Name) -> list[int]:
        """Sizes that pass the slice bounds which no run has yet: `ids[:, :512]` asks for 515."""
        traces = {n: run for n, run in self._along(name).items() if isinstance(run, Trace)}
        large, aims = max(traces), set()
        for a, b in zip(traces[min(traces)].steps, traces[large].steps, strict=True):
            if a.name == "index":
                sizes = zip(a.specs[0].shape, b.specs[0].shape, strict=True)
                grown = [after for before, after in sizes if after > before]
                kept = (x for x, y in zip(_bounds(a), _bounds(b), strict=False) if x == y)
                aims |= {-(-(x + 3) * large // size) for x in kept for size in grown if x >= size}
        return sorted(aim for aim in aims if aim <= _FARTHEST)

    def _vary_together(self, taken: dict[Name, list[int]]) -> None:
        """Change all dims at once, which tells a product of two from their sum."""
        choices = {name: [n for n in sizes if n > 1][:3] for name, sizes in taken.items()}
        choices = {name: sizes for name, sizes in choices.items() if sizes}
        for turn in range(3 if len(choices) > 1 else 0):
            picks = enumerate(choices.items(), turn)
            self._run({name: sizes[i % len(sizes)] for i, (name, sizes) in picks})

    def _run(self, changes: dict[Name, int]) -> Exception | None:
        """Record the model at other sizes. The answer is what it raised, if it did."""
        sizes = self._example | changes
        key = tuple(sizes.values())
        if key not in self._runs:
            try:
                self._runs[key] = trace = self._record(sizes)
            except ExportError:
                raise
            except Exception as error:
                self._runs[key] = error.with_traceback(None)  # Whose frames hold tensors.
            else:
                self._compare(trace, changes)
        run = self._runs[key]
        return run if isinstance(run, Exception) else None

    def _record(self, sizes: dict[Name, int]) -> Trace:
        tensors = self.arguments.tensors.values()
        # The example's values may be indices into an axis that has now shrunk.
        with contextlib.suppress(BadIndex):
            return record(self._model, self.arguments, [_resized(x, sizes) for x in tensors])
        return record(self._model, self.arguments, [_resized(x, sizes, True) for x in tensors])

    def _compare(self, trace: Trace, changes: dict[Name, int]) -> None:
        for expected, found in zip(self._outline, trace.outline(), strict=False):
            if expected != found:
                here = ", ".join(f"{name.__name__}={size}" for name, size in changes.items())
                raise ExportError(
                    f"the model runs other ops at {here} than for the example, from {expected[0]} "
                    "on. Python loops or branches on that size, or keeps a tensor between calls. "
                    "Leave the dim out of dynamic, or give it a range in which the ops stay alike."
                )


def _bounds(index: Step) -> list[int]:
    """How far each start, stop and step of the slices reaches."""
    return [abs(n or 0) for part in index.args if isinstance(part, tuple) for n in part]


def shape_at(shape: dims.Shape, sizes: Mapping[Name, int]) -> dims.Shape:
    """`shape` with some dims at other sizes. A `Sum` or `Prod` of those follows them."""
    found = (_size_of(type(dim), sizes) for dim in shape)
    return tuple(x if n is None else dims.resized(x, n) for x, n in zip(shape, found, strict=True))


def _size_of(name: Name, sizes: Mapping[Name, int]) -> int | None:
    parts = [_size_of(part, sizes) for part in dims.parts_of(name)]
    if name in sizes or not parts or None in parts:
        return sizes.get(name)
    known = [part or 0 for part in parts]
    return math.prod(known) if issubclass(name, Prod) else sum(known)


def _resized(x: Value, sizes: Mapping[Name, int], zeros: bool = False) -> Value:
    """`x` at other sizes, with its elements cut off or repeated."""
    spec, array = x._spec, arrays.numpy(x)
    shape = shape_at(spec.shape, sizes)
    if zeros or not array.size:
        array = np.zeros(shape, array.dtype)
    for axis, size in enumerate(shape):
        if size != array.shape[axis]:
            array = array.take(range(size), axis, mode="wrap")
    return arrays.upload(spec.device, array, spec.dtype, shape)


def _fails(name: Name, size: int, failure: Exception, meaning: str) -> ExportError:
    return ExportError(
        f"{name.__name__} cannot be dynamic: the model fails at {name.__name__}={size}, {meaning}. "
        f"{type(failure).__name__}: {failure}"
    )


def _ranges(op: str, dynamic: Dynamic) -> dict[Name, object]:
    given = (dynamic,) if dims.is_name(dynamic) or not isinstance(dynamic, Iterable) else dynamic
    ranges: dict[Name, object] = {}
    for entry in given:
        if not dims.is_name(entry) or not dims.is_named(name := dims.as_name(entry)):
            raise TypeError(f"{op}: dynamic takes dim names, such as (Batch,), not {entry!r}")
        if name is dims.One:
            raise ValueError(f"{op}: One cannot be dynamic, since its size is always 1")
        if any(other is not name and other.__name__ == name.__name__ for other in ranges):
            raise ExportError(f"two dynamic dims are called {name.__name__}. Rename one.")
        ranges[name] = given[entry] if isinstance(given, Mapping) else None
    return ranges


def _span(op: str, name: Name, given: object, size: int) -> Span:
    if given is None:
        return Span(min(size, 1), size, None)
    match given:
        case (int(least), int(most)) if 0 <= least <= size <= most:
            return Span(int(least), size, int(most))
        case (int(least), int(usual), int(most)) if (
            0 <= least <= min(size, usual) and max(size, usual) <= most
        ):
            return Span(int(least), int(usual), int(most))
    raise ValueError(
        f"{op}: the range of {name.__name__} is (least, most) or (least, usual, most), "
        f"around the example's {size}, not {given!r}"
    )
