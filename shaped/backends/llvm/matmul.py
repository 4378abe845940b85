"""Matrix products, cut into blocks that stay in cache and that threads can share.

They do not go to NumPy's BLAS. Its threads would compete with ours, it cannot be called from
inside a native program on every platform, and it repacks both operands, which small batches do not
repay. Here each element is summed in one order, whatever the number of threads.
"""

import functools
import math

from shaped.backends.llvm import compiler
from shaped.backends.llvm.builder import I1, POINTER, VOID, Type, Value
from shaped.backends.llvm.frames import KernelFunction, Launch, advanced
from shaped.backends.llvm.matmul_tiles import (
    TILE_ROWS,
    Order,
    compile_pack,
    compile_tile,
    lanes_of,
    widest_panel,
)
from shaped.dtypes import Dtype, Floating, compute_type
from shaped.ir.layout import Layout, coalesce
from shaped.ir.primitives import SCRATCH, Matmul, Program, Ref, Step, aligned, copy

_MAX_DEPTH = 256
"""The most rows of B in a panel."""
_MAX_ROWS = 512
"""The most rows of A that one packing of a panel serves."""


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
    last_width = -(-(n - (panels - 1) * columns) // lanes)
    words = [
        compile_pack(dtype, order),
        compile_tile(dtype, widest_panel() if panels > 1 else last_width),
        compile_tile(dtype, last_width),
        *(m, n, k, rows, _even_part(k, _MAX_DEPTH, lanes)),
        *(stride * size for x in layouts for stride in x.strides[-2:]),
    ]
    for loop in loops:
        words += [loop.size, *(step * size for step in loop.steps)]
    code = _compile(dtype, len(loops), work.bias is not None)
    tasks = math.prod(batch) * -(-m // rows) * panels
    return Launch(code, tasks, out.elements * k / lanes / 1.5, words)


def _even_part(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`."""
    part = -(-total // -(-total // most))
    return -(-part // multiple) * multiple


@functools.cache
def _compile(dtype: Dtype, batch_loops: int, has_bias: bool) -> int:
    return compiler.load(_Product(dtype, batch_loops, has_bias))


class _Product(KernelFunction):
    def __init__(self, dtype: Dtype, batch_loops: int, has_bias: bool) -> None:
        super().__init__()
        self.size, self.lanes = dtype.itemsize, lanes_of(dtype)
        self.columns = columns = widest_panel() * self.lanes
        bases = [self.buffer() for _ in range(3 + has_bias)]
        self.pack, full_tile, last_tile = (self.word(POINTER) for _ in range(3))
        m, n, self.k, rows, self.depth = self.words(5)
        self.strides = [self.words(2) for _ in bases]
        batch = [(self.word(), self.words(len(bases))) for _ in range(batch_loops)]

        row = Type("i8", columns * self.size)
        self.panel, self.edge = self.stack(row, _MAX_DEPTH), self.stack(row, TILE_ROWS)
        self.zeros = self.stack(row)
        self.store(self.constant(0, row), self.zeros)
        for i in range(TILE_ROWS):  # Its spare lanes take part in sums, and must not be subnormal.
            self.store(self.constant(0, row), self.edge + i * row.lanes)

        counts = [
            *(size for size, _ in batch),
            (m + rows - 1) // rows,
            (n + (columns - 1)) // columns,
        ]
        with self.tasks(counts) as (outer, first, last), self.loop(first, last) as panel:
            i, j = outer[-1] * rows, panel * columns
            matrices = advanced(bases, outer, [steps for _, steps in batch])
            a, b, *rest = matrices
            corners = [
                a + i * self.strides[0][0],
                b + j * self.strides[1][1],
                *(
                    x + (i * step + j * self.size)
                    for x, (step, _) in zip(rest, self.strides[2:], strict=True)
                ),
            ]
            tile = self.select(n - j > columns, full_tile, last_tile)
            self._block(corners, self.smaller(m - i, rows), self.smaller(n - j, columns), tile)

    def _block(self, corners: list[Value], rows: Value, columns: Value, tile: Value) -> None:
        """`rows` by `columns` of the result, summed one panel of depth at a time."""
        (a, b, *bias, out), (a_steps, b_steps, *_, (out_step, _)) = corners, self.strides
        first_addend = (bias[0], self.strides[2][0]) if bias else (self.zeros, self.constant(0))
        with self.loop(0, self.k, self.depth) as k:
            depth = self.smaller(self.k - k, self.depth)
            source = b + k * b_steps[0]
            self.call(self.pack, VOID, self.panel, source, depth, columns, *b_steps)
            following = self.select(
                k + depth < self.k, source + depth * b_steps[0], b + b_steps[1] * self.columns
            )
            addend = self.select(k.equals(0), first_addend[0], out)
            addend_step = self.select(k.equals(0), first_addend[1], out_step)
            with self.loop(0, rows, TILE_ROWS) as i:
                count = self.smaller(rows - i, TILE_ROWS)
                factors = (
                    a + (i * a_steps[0] + k * a_steps[1]),
                    *a_steps,
                    count,
                    self.panel,
                    depth,
                )
                ahead = self._ahead(following, i // TILE_ROWS, b_steps)
                target = (out + i * out_step, out_step)
                self._tile(
                    tile,
                    target,
                    (addend + i * addend_step, addend_step),
                    (*factors, *ahead),
                    count,
                    columns,
                )

    def _ahead(self, panel: Value, tile: Value, steps: list[Value]) -> tuple[Value, Value]:
        """Which part of the next panel a tile prefetches: where it starts, and its step in depth."""
        depth_step, column_step = steps
        by_rows = column_step.equals(self.size)
        lines = self.columns * self.size // 64
        start = self.select(by_rows, self.smaller(tile, lines) * 64, self.constant(0))
        return panel + start, self.select(by_rows, depth_step, self.constant(0))

    def _tile(
        self,
        tile: Value,
        out: tuple[Value, Value],
        addend: tuple[Value, Value],
        factors: tuple[Value, ...],
        rows: Value,
        columns: Value,
    ) -> None:
        """One tile. If its last vector would cross the end of a row, it works in `edge` instead."""
        edge = (self.edge, self.constant(self.columns * self.size))

        def copy_rows(target: tuple[Value, Value], source: tuple[Value, Value]) -> None:
            with self.loop(0, rows) as i:
                places = (start + i * step for start, step in (target, source))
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
            copy_rows(edge, addend)
            self.call(tile, VOID, *edge, *edge, *factors)
            copy_rows(out, edge)

        self.either((columns & self.lanes - 1).equals(0), directly, by_way_of_edge)
