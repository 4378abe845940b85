"""Depthwise convolution, a tile of one plane at a time.

A tile's part of the image is copied into a field, with its padding, and with a plane for each
phase of the strides. The features are laid out with the field's pitch. Each tap is then one fixed
distance from its feature, so vectors run on across the ends of rows, however short those are.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from shaped.backends.llvm import compiler, vectors
from shaped.backends.llvm.builder import I64, Type, Value, Variable
from shaped.backends.llvm.frames import WORD, KernelFunction, Launch
from shaped.backends.llvm.strips import Matrix, across_lanes, even_part, lanes_of
from shaped.backends.llvm.vectors import Access, computed_as, stored_as
from shaped.caching import memoized
from shaped.composites.convolution import Convolution, Convolving, WeightGradient
from shaped.dtypes import Dtype, compute_type

_MAX_TAPS = 1024
_FIELD_BYTES = 128 << 10
_CACHED_BYTES = 16 << 10
"""A field of this size stays in the first-level cache, beside its features."""
_WIDEST = 512
_UNROLLED = 4
"""How many vectors of features are summed side by side."""
_TAPS_AT_ONCE = 9
"""How many taps' gradients are."""
_SLACK = (_UNROLLED + 1) * 64
"""How many bytes the last vectors may reach past a tile."""


class _Tiling:
    """How the features are cut into tiles, and how a tile's field is laid out, in elements."""

    def __init__(self, work: Convolving) -> None:
        self.slides, (height, width) = work.slides, work.features.sizes[2:]
        self.phases = [min(x.stride, x.span) for x in self.slides]
        below, self.beside = ((x.span - 1) // x.stride for x in self.slides)
        self.width = even_part(width, _WIDEST)
        self.pitch = self.width + self.beside
        row_bytes = math.prod(self.phases) * self.pitch * work.wide.itemsize
        self.height = even_part(height, max(_CACHED_BYTES // row_bytes - below, below))
        self.rows = self.height + below
        self.nbytes = self.rows * row_bytes + self.beside * work.wide.itemsize
        self.counts = -(-height // self.height), -(-width // self.width)

    def distance(self, tap: tuple[int, ...]) -> int:
        """How far into the field a tap of the tile's first window lies."""
        (row, down), (column, along) = (
            divmod(i * x.dilation, x.stride) for i, x in zip(tap, self.slides, strict=True)
        )
        return ((down * self.phases[1] + along) * self.rows + row) * self.pitch + column


def suits(work: Convolving) -> bool:
    """Whether a kernel takes a depthwise convolution, or its weight's gradient."""
    few = math.prod(work.weight.sizes[2:]) <= _MAX_TAPS
    return few and _Tiling(work).nbytes <= _FIELD_BYTES


def launch(work: Convolving) -> Launch:
    """A task is a tile, or for the weight's gradient, all the tiles of one filter."""
    tiling, dtype, (batch, filters, *_) = _Tiling(work), work.image.dtype, work.features.sizes
    size, wide_size = dtype.itemsize, work.wide.itemsize
    taps = list(itertools.product(*(range(x.kernel) for x in work.slides)))
    bias = work.bias if isinstance(work, Convolution) else None
    words = [batch, filters, filters // work.groups, len(taps), tiling.nbytes, *tiling.counts]
    words += [tiling.height, tiling.width, tiling.rows, tiling.pitch, *tiling.phases]
    words += [n for x in work.slides for n in (x.stride, x.before)]
    for x in (work.image, work.features):
        words += [*(stride * size for stride in x.strides), *x.sizes[2:]]
    words += [x.strides[0] * size if x else 0 for x in (work.weight, bias)]
    down, along = work.weight.strides[2:]
    for i, j in taps:
        words += [tiling.distance((i, j)) * wide_size, (i * down + j * along) * size]

    steps = work.slides[1].stride * work.image.strides[3], work.features.strides[3]
    style = _Style(dtype, *(Access.of(step) if step else Access.STRIDED for step in steps))
    cycles = work.features.elements * (len(taps) + 12) / lanes_of(work.wide)
    if isinstance(work, WeightGradient):
        code, tasks = _compile(_Gradient, style, even_part(len(taps), _TAPS_AT_ONCE)), filters
    else:
        code = _compile(_Forward, style, bias is not None)
        tasks = batch * filters * math.prod(tiling.counts)
    return Launch(code, tasks, cycles, words, uses_room=True)


class _Style(NamedTuple):
    dtype: Dtype
    image: Access
    features: Access


@memoized()
def _compile(kernel: "type[_Forward | _Gradient]", style: _Style, variant: int) -> int:
    return compiler.load(kernel(style, variant))


class _Planes:
    """The image or the features."""

    def __init__(self, f: KernelFunction, start: Value) -> None:
        self.start, self.steps, (self.height, self.width) = start, f.words(4), f.words(2)

    def at(self, n: Value, channel: Value) -> Matrix:
        """One plane."""
        return Matrix(self.start + (n * self.steps[0] + channel * self.steps[1]), *self.steps[2:])


class _Kernel(KernelFunction):
    def _begin_with(self, style: _Style, image: Value, features: Value) -> None:
        wide = compute_type(style.dtype)
        self.style, self.lanes, self.size = style, lanes_of(wide), wide.itemsize
        self.kind = Type(computed_as(wide), self.lanes)
        self.batch, self.filters, self.multiplier, self.taps, used = self.words(5)
        self.counts = self.words(2)
        self.height, self.width, self.rows, self.pitch = self.words(4)
        self.phases, self.down, self.along = self.words(2), self.words(2), self.words(2)
        self.image, self.features = _Planes(self, image), _Planes(self, features)
        self.filter_step, self.bias_step = self.words(2)
        self.table = self.remaining_words()
        self.field, self.tile = (self.claim(_FIELD_BYTES + 2 * _SLACK) for _ in range(2))
        self.by_tap = self.claim((_MAX_TAPS + _TAPS_AT_ONCE) * self.lanes * self.size)
        self.tile_bytes = self.height * self.pitch * self.size
        # The last vectors read on past the field, and must meet no NaN there.
        staged = self.phases[0] * self.phases[1] * self.rows * self.pitch * self.size
        with self.loop(staged, used + _SLACK, self.lanes * self.size) as offset:
            self.store(self.constant(0, self.kind), self.field + offset)

    def _distance(self, tap: Value) -> Value:
        return self.load(I64, self.table + tap * (2 * WORD))

    def _in_weight(self, weight: Value, filter: Value, tap: Value) -> Value:
        offset = self.load(I64, self.table + (tap * (2 * WORD) + WORD))
        return weight + (filter * self.filter_step + offset)

    def _fill_field(self, n: Value, filter: Value, top: Value, left: Value) -> None:
        (down, above), (along, before) = self.down, self.along
        plane, target = self.image.at(n, filter // self.multiplier), Variable(self.field)
        with self.loop(0, self.phases[0]) as i, self.loop(0, self.phases[1]) as j:
            y, x = top * down + i - above, left * along + j - before
            source = _Source(plane, self.image.height, self.image.width, self.style.image)
            self._stage(target.value, self.rows, source, (y, down), (x, along))
            target.value += self.rows * self.pitch * self.size

    def _stage(
        self,
        target: Value,
        rows: Value,
        source: "_Source",
        down: tuple[Value, Value],
        along: tuple[Value, Value],
    ) -> None:
        """Copy rows of the pitch, given the start and step along each axis. Outside is zero.

        A row's last vector runs on into the next row, which is written after it.
        """
        (top, row_step), (left, step), dtype = down, along, self.style.dtype
        offsets = vectors.lane_offsets(self, step * source.plane.column_step, self.lanes)
        ramp = self.integers(range(self.lanes)) * self._each(step) + self._each(left)
        with self.loop(0, rows) as i:
            y, xs = top + i * row_step, Variable(ramp)
            width = self._each(
                self.select(self.compare("icmp ult", y, source.height), source.width, 0)
            )
            with self.loop(0, self.pitch, self.lanes) as j:
                place = source.plane.at(y, left + j * step).start
                mask, kind = (
                    self.compare("icmp ult", xs.value, width),
                    self.kind.of(stored_as(dtype)),
                )
                self.prefetch(place + 2048)
                raw = vectors.read(self, kind, place, source.access, offsets, mask)
                self.store(vectors.widened(raw, dtype), target + (i * self.pitch + j) * self.size)
                xs.value += self._each(step * self.lanes)

    def _each(self, x: Value) -> Value:
        return self.splat(x.to("trunc", "i32"), self.lanes)

    def _scalar(self, place: Value) -> Value:
        return vectors.widened(
            self.load(Type(stored_as(self.style.dtype)), place), self.style.dtype
        )


class _Source(NamedTuple):
    plane: Matrix
    height: Value
    width: Value
    access: Access


class _Forward(_Kernel):
    def __init__(self, style: _Style, biases: int) -> None:
        super().__init__()
        image, weight, *bias, features = (self.buffer() for _ in range(3 + biases))
        self._begin_with(style, image, features)
        counts = self.batch, *self.counts, self.filters
        with self.tasks(counts) as ((n, i, j), first, last), self.loop(first, last) as filter:
            top, left = i * self.height, j * self.width
            self._fill_field(n, filter, top, left)
            start = self.constant(0, self.kind)
            for place in bias:
                start = self.splat(self._scalar(place + filter * self.bias_step), self.lanes)
            with self.loop(0, self.taps) as tap:
                factor = self._scalar(self._in_weight(weight, filter, tap))
                self.store(factor, self.by_tap + tap * self.size)
            self._correlate(start)
            self._write(self.features.at(n, filter).at(top, left), top, left)

    def _correlate(self, start: Value) -> None:
        step = self.lanes * self.size
        with self.loop(0, self.tile_bytes, _UNROLLED * step) as offset:
            sums = [Variable(start) for _ in range(_UNROLLED)]
            with self.loop(0, self.taps) as tap:
                factor = self.load(Type(self.kind.element), self.by_tap + tap * self.size)
                factors, place = (
                    self.splat(factor, self.lanes),
                    self.field + offset + self._distance(tap),
                )
                for i, total in enumerate(sums):
                    pixels = self.load(self.kind, place + i * step)
                    total.value = self.intrinsic("fmuladd", factors, pixels, total.value)
            for i, total in enumerate(sums):
                self.store(total.value, self.tile + (offset + i * step))

    def _write(self, out: Matrix, top: Value, left: Value) -> None:
        columns = self.smaller(self.features.width - left, self.width)
        offsets = vectors.lane_offsets(self, out.column_step, self.lanes)
        whole = columns & -self.lanes
        rest = vectors.first_lanes(self, columns - whole, self.lanes)

        def move(i: Value, j: Value, mask: Value | None) -> None:
            sums = self.load(self.kind, self.tile + (i * self.pitch + j) * self.size)
            raw, place = vectors.narrowed(sums, self.style.dtype), out.at(i, j).start
            self.prefetch(place + 2048)
            vectors.write(self, raw, place, self.style.features, offsets, mask)

        with self.loop(0, self.smaller(self.features.height - top, self.height)) as i:
            with self.loop(0, whole, self.lanes) as j:
                move(i, j, None)
            with self.when(whole < columns):
                move(i, whole, rest)


class _Gradient(_Kernel):
    def __init__(self, style: _Style, at_once: int) -> None:
        super().__init__()
        image, features, weight = (self.buffer() for _ in range(3))
        self._begin_with(style, image, features)
        with self.loop(self.start, self.stop) as filter:
            with self.loop(0, self.taps + at_once) as tap:
                self.store(self.constant(0, self.kind), self._total(tap))
            with self._tiles() as (n, top, left):
                self._fill_field(n, filter, top, left)
                self._fill_tile(self.features.at(n, filter).at(top, left), top, left)
                with self.loop(0, self.taps, at_once) as first:
                    self._accumulate([first + i for i in range(at_once)])
            with self.loop(0, self.taps) as tap:
                terms = self.load(self.kind, self._total(tap))
                total = self.lane(across_lanes(lambda a, b: self.binary("fadd", a, b), terms))
                self.store(
                    vectors.narrowed(total, style.dtype), self._in_weight(weight, filter, tap)
                )

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Value, Value, Value]]:
        with (
            self.loop(0, self.batch) as n,
            self.loop(0, self.features.height, self.height) as top,
            self.loop(0, self.features.width, self.width) as left,
        ):
            yield n, top, left

    def _fill_tile(self, plane: Matrix, top: Value, left: Value) -> None:
        width, whole = (
            self.smaller(self.features.width - left, self.width),
            (self.constant(0), self.constant(1)),
        )
        source = _Source(plane, self.features.height - top, width, self.style.features)
        self._stage(self.tile, self.height, source, whole, whole)
        self.store(self.constant(0, self.kind), self.tile + self.tile_bytes)

    def _total(self, tap: Value) -> Value:
        return self.by_tap + tap * (self.lanes * self.size)

    def _accumulate(self, taps: list[Value]) -> None:
        """Add a tile's terms to some taps' totals. Taps past the last repeat it, to no effect."""
        places = [self.field + self._distance(self.smaller(tap, self.taps - 1)) for tap in taps]
        sums = [Variable(self.constant(0, self.kind)) for _ in taps]
        with self.loop(0, self.tile_bytes, self.lanes * self.size) as offset:
            given = self.load(self.kind, self.tile + offset)
            for place, total in zip(places, sums, strict=True):
                pixels = self.load(self.kind, place + offset)
                total.value = self.intrinsic("fmuladd", given, pixels, total.value)
        for place, total in zip(map(self._total, taps), sums, strict=True):
            self.store(self.binary("fadd", self.load(self.kind, place), total.value), place)
