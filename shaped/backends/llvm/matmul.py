"""Matrix products, cut into blocks that stay in cache and that threads can share.

They do not go to NumPy's BLAS. Its threads would compete with ours, it cannot be called from
inside a native program on every platform, and it repacks both operands, which small batches do not
repay. Here each element is summed in one order, whatever the number of threads.
"""

import math
from typing import NamedTuple

from shaped.backends.llvm import compiler
from shaped.backends.llvm.builder import I1, POINTER, VOID, Type, Value
from shaped.backends.llvm.frames import KernelFunction, Launch, advanced
from shaped.backends.llvm.matmul_tiles import (
    TILE_ROWS,
    UNROLL,
    Order,
    compile_pack,
    compile_tile,
    lanes_of,
    widest_panel,
)
from shaped.caching import memoized
from shaped.dtypes import Dtype, Floating, compute_type
from shaped.ir.layout import Layout, coalesce
from shaped.ir.primitives import SCRATCH, Matmul, Program, Ref, Step, aligned, copy

_MAX_DEPTH = 256
"""The most rows of B in a panel."""
_MAX_ROWS = 192
"""The most rows of A that one packing of a panel serves."""

_PANELS_PER_PACK = 3
"""The fewest panels that repay packing a block of A."""


def lower(work: Matmul) -> Program | None:
    """What to run in place of a product that the tiles do not suit."""
    dtype, (*_, m, n) = work.out.dtype, work.out.sizes
    if not issubclass(dtype, Floating) or min(m, n) < 2 or not work.a.sizes[-1]:
        return work.decompose()
    spaced_bias = work.bias is not None and work.bias.strides[-1] != 1
    return _in_f32(work) if compute_type(dtype) is not dtype or spaced_bias else None


def _in_f32(work: Matmul) -> Program:
    """The product of dense copies of the operands, in the compute type."""
    steps, staged, places, used = [], [], [], 0
    operands = [x for x in (work.a, work.b, work.bias, work.out) if x is not None]
    for slot, x in enumerate(operands):
        # What is shared along a batch axis or a row is copied once.
        sizes = (
            *(n if step else 1 for n, step in zip(x.sizes[:-1], x.strides, strict=False)),
            x.sizes[-1],
        )
        source, wide = x._replace(sizes=sizes), Layout.dense(compute_type(x.dtype), sizes)
        places.append(Ref(SCRATCH, used))
        staged.append(wide._replace(sizes=x.sizes))
        is_out = slot == len(operands) - 1
        steps.append(
            Step(copy(wide, source), (places[-1], Ref(slot)))
            if is_out
            else Step(copy(source, wide), (Ref(slot), places[-1]))
        )
        used += aligned(wide.nbytes)
    product = Matmul(staged[0], staged[1], staged[2] if work.bias else None, staged[-1])
    steps.insert(-1, Step(product, tuple(places)))
    return Program(tuple(steps), used)


def launch(work: Matmul, threads: int) -> Launch:
    """Each task is one panel's columns, for a block of rows of one matrix in the batch."""
    a, b, out = work.a, work.b, work.out
    dtype, (*batch, m, n), k = out.dtype, out.sizes, a.sizes[-1]
    lanes, size = lanes_of(dtype), dtype.itemsize
    columns = widest_panel() * lanes
    panels = -(-n // columns)
    layouts = [x for x in (a, b, work.bias, out) if x is not None]
    loops = coalesce(batch, [x.strides for x in layouts])

    shares = -(-2 * threads // max(math.prod(batch) * panels, 1)) if threads > 1 else 1
    rows = _even_part(m, min(_MAX_ROWS, max(-(-m // shares), 4 * TILE_ROWS)), TILE_ROWS)
    order = (
        Order.COLUMNS
        if b.strides[-1] == 1
        else Order.DEPTH
        if b.strides[-2] == 1
        else Order.NEITHER
    )
    # Walking a transposed A takes a new cache line, and soon a new page, at every step.
    packs_a = a.strides[-2] == 1 and a.strides[-1] > _MAX_ROWS and panels >= _PANELS_PER_PACK
    last_width = -(-(n - (panels - 1) * columns) // lanes)
    words = [
        compile_pack(dtype, order),
        compile_tile(dtype, widest_panel() if panels > 1 else last_width),
        compile_tile(dtype, last_width),
        compile_pack(dtype, Order.COLUMNS) if packs_a else 0,
        *(m, n, k, rows, _even_part(k, _MAX_DEPTH, lanes)),
        *(stride * size for x in layouts for stride in x.strides[-2:]),
    ]
    for loop in loops:
        words += [loop.size, *(step * size for step in loop.steps)]
    code = _compile(dtype, len(loops), work.bias is not None)
    tasks = math.prod(batch) * -(-m // rows) * panels
    return Launch(
        code, tasks, out.elements * k / lanes / 1.5, words, grain=_PANELS_PER_PACK if packs_a else 1
    )


def _even_part(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`."""
    part = -(-total // -(-total // most))
    return -(-part // multiple) * multiple


@memoized()
def _compile(dtype: Dtype, batch_loops: int, has_bias: bool) -> int:
    return compiler.load(_Product(dtype, batch_loops, has_bias))


class _Rows(NamedTuple):
    """A matrix whose rows start `step` bytes apart."""

    start: Value
    step: Value

    def at(self, row: Value, offset: Value | int = 0) -> "_Rows":
        return _Rows(self.start + row * self.step + offset, self.step)

    def unless(self, condition: Value, other: "_Rows") -> "_Rows":
        return _Rows(
            *(condition.function.select(condition, b, a) for a, b in zip(self, other, strict=True))
        )


class _Product(KernelFunction):
    """for each block of rows:  for each block of depth:  for each panel:  for each tile"""

    def __init__(self, dtype: Dtype, batch_loops: int, has_bias: bool) -> None:
        super().__init__()
        self.size, self.lanes = dtype.itemsize, lanes_of(dtype)
        self.columns = widest_panel() * self.lanes
        bases = [self.buffer() for _ in range(3 + has_bias)]
        self.pack_b, self.full_tile, self.last_tile, self.pack_a = (
            self.word(POINTER) for _ in range(4)
        )
        m, self.n, self.k, rows, self.depth = self.words(5)
        self.strides = [self.words(2) for _ in bases]
        batch = [(self.word(), self.words(len(bases))) for _ in range(batch_loops)]

        row = Type("i8", self.columns * self.size)
        self.panel = self.stack(row, _MAX_DEPTH)
        self.block = self.stack(Type("i8", self.size), _MAX_DEPTH * _MAX_ROWS)
        self.edge = _Rows(self.stack(row, TILE_ROWS), self.constant(row.lanes))
        self.zeros = _Rows(self.stack(row), self.constant(0))
        # The edge's spare lanes take part in sums, where a stray subnormal would be slow.
        for place in (
            self.zeros.start,
            *(self.edge.start + i * row.lanes for i in range(TILE_ROWS)),
        ):
            self.store(self.constant(0, row), place)

        blocks, panels = (m + rows - 1) // rows, (self.n + (self.columns - 1)) // self.columns
        with self.tasks([*(size for size, _ in batch), blocks, panels]) as (outer, first, last):
            starts = advanced(bases, outer, [steps for _, steps in batch])
            a, b, *bias, out = map(_Rows, starts, [step for step, _ in self.strides])
            i = outer[-1] * rows
            with self.loop(0, self.k, self.depth) as k:
                self._pass(
                    a.at(i),
                    b,
                    [x.at(i) for x in bias],
                    out.at(i),
                    self.smaller(m - i, rows),
                    k,
                    (first, last),
                )

    def _pass(
        self,
        a: _Rows,
        b: _Rows,
        bias: list[_Rows],
        out: _Rows,
        rows: Value,
        k: Value,
        panels: tuple[Value, Value],
    ) -> None:
        """Add the part of the sum that starts at depth `k`, to `rows` rows of some panels."""
        depth, column_step = self.smaller(self.k - k, self.depth), self.strides[1][1]
        left = self._left(a, k, rows, depth)
        first, last = (panel * self.columns for panel in panels)
        with self.loop(first, last, self.columns) as j:
            columns = self.smaller(self.n - j, self.columns)
            right = b.at(k, j * column_step)
            self.call(
                self.pack_b, VOID, self.panel, right.start, depth, columns, b.step, column_step
            )
            wraps = j + self.columns >= last
            following = b.at(k, (j + self.columns) * column_step).unless(
                wraps, b.at(k + depth, first * column_step)
            )
            tile = self.select(self.n - j > self.columns, self.full_tile, self.last_tile)
            with self.loop(0, rows, TILE_ROWS) as i:
                target, count = out.at(i, j * self.size), self.smaller(rows - i, TILE_ROWS)
                addend = target.unless(
                    k.equals(0), bias[0].at(i, j * self.size) if bias else self.zeros
                )
                ahead = self._ahead(following, i // TILE_ROWS, depth)
                factors = (*left[0].at(i), left[1], *ahead, count, self.panel, depth)
                self._tile(tile, target, addend, factors, count, columns)

    def _left(self, a: _Rows, k: Value, rows: Value, depth: Value) -> tuple[_Rows, Value]:
        """A block of A, packed if that was asked for, and its step in depth."""
        step = self.strides[0][1]
        start = a.start + k * step

        def packed() -> list[Value]:
            self.call(self.pack_a, VOID, self.block, start, depth, rows, step, a.step)
            return [self.block, (rows + (self.lanes - 1) & -self.lanes) * self.size]

        as_it_is = self.pack_a.to("ptrtoint", "i64").equals(0)
        first, depth_step = self.either(as_it_is, lambda: [start, step], packed)
        return _Rows(first, a.step), depth_step

    def _ahead(self, following: _Rows, tile: Value, depth: Value) -> _Rows:
        """The part of the next panel that one tile prefetches. The first tiles cover it all."""
        column_step, lines = self.strides[1][1], self.columns * self.size // 64
        along_rows = _Rows(
            following.at(tile // lines * (depth // UNROLL), tile % lines * 64).start, following.step
        )
        along_depth = _Rows(following.start + tile * 64, column_step)
        adjacent = column_step.equals(self.size)
        needed = self.select(adjacent, self.constant(lines * UNROLL), depth * self.size // 64 + 1)
        return along_depth.unless(adjacent, along_rows).unless(tile >= needed, self.zeros)

    def _tile(
        self,
        tile: Value,
        out: _Rows,
        addend: _Rows,
        factors: tuple[Value, ...],
        rows: Value,
        columns: Value,
    ) -> None:
        """One tile. If its last vector would cross the end of a row, it works in `edge` instead."""

        def copy_rows(target: _Rows, source: _Rows) -> None:
            with self.loop(0, rows) as i:
                places = target.at(i).start, source.at(i).start
                self.call(
                    "llvm.memcpy.p0.p0.i64",
                    VOID,
                    *places,
                    columns * self.size,
                    self.constant(0, I1),
                )

        def directly() -> None:
            self.call(tile, VOID, *out, *addend, *factors)

        def by_way_of_edge() -> None:
            copy_rows(self.edge, addend)
            self.call(tile, VOID, *self.edge, *self.edge, *factors)
            copy_rows(out, self.edge)

        self.either((columns & self.lanes - 1).equals(0), directly, by_way_of_edge)
