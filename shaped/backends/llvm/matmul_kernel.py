"""The kernel of a matrix product: the loops around the tiles.

    for each block of rows:
        for each block of depth:
            for each panel of columns:  pack it
                for each tile of rows:  multiply, and after the last depth, finish

To finish a tile is to call a map's kernel on it while it is still in the first-level cache.
"""

from typing import NamedTuple

from shaped.backends.llvm import compiler
from shaped.backends.llvm.builder import I1, I64, POINTER, VOID, Type, Value
from shaped.backends.llvm.frames import CODE, TASKS, WORD, KernelFunction, advanced
from shaped.backends.llvm.matmul_tiles import TILE_ROWS, UNROLL, WATCHED, lanes_of, widest_panel
from shaped.caching import memoized
from shaped.dtypes import Dtype

MAX_DEPTH = 256
"""The most rows of B in a panel."""
MAX_ROWS = 192
"""The most rows of A that one packing of a panel serves."""
MAX_SLOTS = 64
"""The most buffers and numbers that a finishing map can have."""


def edge_pitch(dtype: Dtype) -> int:
    """The elements between rows of the tile that a finishing map reads."""
    return (widest_panel() + 1) * lanes_of(dtype)


@memoized()
def compile_product(dtype: Dtype, batch_loops: int) -> int:
    """The address of the kernel. `matmul.launch` lists its words."""
    return compiler.load(_Product(dtype, batch_loops))


class _Rows(NamedTuple):
    """A matrix whose rows start `step` bytes apart."""

    start: Value
    step: Value

    def at(self, row: Value, offset: Value | int = 0) -> "_Rows":
        return _Rows(self.start + row * self.step + offset, self.step)

    def unless(self, condition: Value, other: "_Rows") -> "_Rows":
        select = condition.function.select
        return _Rows(*(select(condition, b, a) for a, b in zip(self, other, strict=True)))


class _Tile(NamedTuple):
    """Where a tile lies in the result."""

    row: Value
    column: Value
    rows: Value
    columns: Value


class _Product(KernelFunction):
    def __init__(self, dtype: Dtype, batch_loops: int) -> None:
        super().__init__()
        self.size, self.lanes = dtype.itemsize, lanes_of(dtype)
        self.columns = widest_panel() * self.lanes
        buffers, numbers = self.skip_operands()
        self.pack_b, self.full_tile, self.last_tile, self.pack_a = (
            self.word(POINTER) for _ in range(4)
        )
        self.m, self.n, self.k, rows, self.depth, bias_count = self.words(6)
        self.has_bias, positions = bias_count.differs(0), (0, 1, 2, bias_count + 2)
        bases = [self.buffer_at(self.coerce(i, I64)) for i in positions]
        self.strides = [self.words(2) for _ in bases]
        batch = [(self.word(), self.words(len(bases))) for _ in range(batch_loops)]

        row = Type("i8", edge_pitch(dtype) * self.size)
        self.panel = self.stack(Type("i8", self.size), MAX_DEPTH * self.columns)
        self.block = self.stack(Type("i8", self.size), MAX_DEPTH * MAX_ROWS)
        self.edge = _Rows(self.stack(Type("i8"), row.lanes * TILE_ROWS), self.constant(row.lanes))
        self.zeros = _Rows(self.stack(Type("i8"), row.lanes), self.constant(0))
        # The edge's spare lanes take part in sums, where a stray subnormal would be slow.
        for place, count in ((self.zeros.start, 1), (self.edge.start, TILE_ROWS)):
            nbytes, zero = self.constant(count * row.lanes), self.constant(0, Type("i8"))
            self.call("llvm.memset.p0.i64", VOID, place, zero, nbytes, self.constant(0, I1))
        self.finish = _Finish(self, bias_count + 3, buffers, numbers)

        blocks, panels = (self.m + rows - 1) // rows, (self.n + (self.columns - 1)) // self.columns
        with self.tasks([*(size for size, _ in batch), blocks, panels]) as (outer, first, last):
            starts = advanced(bases, outer, [steps for _, steps in batch])
            matrices = list(map(_Rows, starts, [step for step, _ in self.strides]))
            top = outer[-1] * rows
            block = _Tile(
                top,
                first * self.columns,
                self.smaller(self.m - top, rows),
                (last - first) * self.columns,
            )
            with self.loop(0, self.k, self.depth) as k:
                self._pass(matrices, block, k)

    def _pass(self, matrices: list[_Rows], block: _Tile, k: Value) -> None:
        """Add the part of the sum that starts at depth `k` to a block of the result."""
        a, b, bias, out = matrices
        depth, column_step = self.smaller(self.k - k, self.depth), self.strides[1][1]
        left, depth_step = self._left(a.at(block.row), k, block.rows, depth)
        finishing = self.finish.exists & (k + depth).equals(self.k)
        end = block.column + block.columns
        with self.loop(block.column, end, self.columns) as j:
            columns, offset = self.smaller(self.n - j, self.columns), j * self.size
            right = b.at(k, j * column_step)
            self.call(
                self.pack_b, VOID, self.panel, right.start, depth, columns, b.step, column_step
            )
            beside, below = (
                b.at(k, (j + self.columns) * column_step),
                b.at(k + depth, block.column * column_step),
            )
            following = beside.unless(j + self.columns >= end, below)
            code = self.select(self.n - j > self.columns, self.full_tile, self.last_tile)
            with self.loop(0, block.rows, TILE_ROWS) as i:
                tile = _Tile(block.row + i, j, self.smaller(block.rows - i, TILE_ROWS), columns)
                target = out.at(tile.row, offset)
                addend = target.unless(
                    k.equals(0), self.zeros.unless(self.has_bias, bias.at(tile.row, offset))
                )
                ahead = self._ahead(following, i // TILE_ROWS, depth)
                watched = self.finish.watched(tile, target, finishing)
                rest = (*left.at(i), depth_step, *ahead, tile.rows, self.panel, depth, *watched)
                self._multiply(code, tile, target, addend, rest, finishing)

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
        column_step, lines = self.strides[1][1], -(-self.columns * self.size // 64)
        along_rows = following.at(tile // lines * (depth // UNROLL), tile % lines * 64)
        along_depth = _Rows(following.start + tile * 64, column_step)
        adjacent = column_step.equals(self.size)
        needed = self.select(adjacent, self.constant(lines * UNROLL), depth * self.size // 64 + 1)
        return along_depth.unless(adjacent, along_rows).unless(tile >= needed, self.zeros)

    def _multiply(
        self,
        code: Value,
        tile: _Tile,
        out: _Rows,
        addend: _Rows,
        rest: tuple[Value, ...],
        finishing: Value,
    ) -> None:
        """One tile. It goes to `edge` to be finished, or if a vector would overrun a row."""
        ragged = (tile.columns & self.lanes - 1).differs(0)

        def copy_rows(target: _Rows, source: _Rows) -> None:
            with self.loop(0, tile.rows) as i:
                places, nbytes = (target.at(i).start, source.at(i).start), tile.columns * self.size
                self.call("llvm.memcpy.p0.p0.i64", VOID, *places, nbytes, self.constant(0, I1))

        with self.when(ragged):
            copy_rows(self.edge, addend)
        target = out.unless(ragged | finishing, self.edge)
        self.call(code, VOID, *target, *addend.unless(ragged, self.edge), *rest)
        with self.when(finishing):
            self.finish.run(tile)
        with self.when(ragged & (finishing ^ 1)):
            copy_rows(out, self.edge)


class _Finish:
    """The map that finishes each tile, if there is one.

    Its words are the step that the watched buffers share and their slots, the places of four
    frames (for a whole tile, and for one that is cut short in columns, in rows or in both), and
    each buffer's two steps. Those frames read slots of their own, which move from tile to tile.
    """

    def __init__(self, f: _Product, first: Value, buffers: Value, numbers: Value) -> None:
        self.f, self.count = f, buffers - first
        self.exists = self.count > 0
        self.table = f.remaining_words()
        self.slots, self.bases = f.stack(I64, MAX_SLOTS + 2), f.stack(POINTER, MAX_SLOTS)
        self.watchlist = f.stack(POINTER, WATCHED)
        f.store(f.edge.start, self.slots + WORD)
        with f.loop(0, self.count) as i:
            f.store(f.buffer_at(first + i), self.bases + i * WORD)
        with f.loop(0, numbers) as i:
            f.store(f.number_at(i), self.slots + (self.count + i + 2) * WORD)

    def _word(self, position: Value | int) -> Value:
        return self.f.load(I64, self.table + position * WORD)

    def watched(self, tile: _Tile, target: _Rows, finishing: Value) -> _Rows:
        """Move the slots to `tile`, and list the memory that is needed once it is multiplied."""
        f = self.f

        def of_finish() -> list[Value]:
            with f.loop(0, self.count) as i:
                row_step, column_step = (
                    self._word(i * 2 + (WATCHED + 5 + axis)) for axis in range(2)
                )
                base = f.load(POINTER, self.bases + i * WORD)
                f.store(
                    base + (tile.row * row_step + tile.column * column_step),
                    self.slots + (i + 2) * WORD,
                )
            for n in range(WATCHED):
                f.store(
                    f.load(POINTER, self.slots + self._word(1 + n) * WORD),
                    self.watchlist + n * WORD,
                )
            return [self._word(0)]

        def of_result() -> list[Value]:
            for i in range(WATCHED):
                f.store(target.start, self.watchlist + i * WORD)
            return [target.step]

        return _Rows(self.watchlist, *f.either(finishing, of_finish, of_result))

    def run(self, tile: _Tile) -> None:
        f = self.f
        kind = (tile.columns < f.columns).to("zext", "i64") + (tile.rows < TILE_ROWS).to(
            "zext", "i64"
        ) * 2
        frame = self.table + self._word(kind + (WATCHED + 1)) * WORD
        code, tasks = f.load(POINTER, frame + CODE * WORD), f.load(I64, frame + TASKS * WORD)
        f.call(code, VOID, frame, self.slots, f.constant(0), tasks)
