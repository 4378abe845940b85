"""The two inner routines of a matrix product: packing a panel of B, and multiplying by it.

A panel is `depth` rows of B, a few vectors wide, copied to adjacent memory. The elements of A are
broadcast one at a time, so A can have any strides.
"""

import enum

from shaped.backends.llvm import compiler, vectors
from shaped.backends.llvm.builder import I64, POINTER, Function, Type, Value, Variable
from shaped.backends.llvm.vectors import Access, computed_as
from shaped.caching import memoized
from shaped.dtypes import Dtype


def lanes_of(dtype: Dtype) -> int:
    """How many elements one register holds."""
    return compiler.host().vector_bytes // dtype.itemsize


def widest_panel() -> int:
    """How many vectors wide a panel may be, with the tile's sums still all in registers."""
    return 4 if compiler.host().registers == 32 else 2


TILE_ROWS = 6
UNROLL = 4
WATCHED = 3
"""How many matrices a tile can prefetch its own part of."""


class Order(enum.Enum):
    """Which of B's axes has adjacent elements."""

    COLUMNS = enum.auto()
    DEPTH = enum.auto()
    NEITHER = enum.auto()


@memoized()
def compile_pack(dtype: Dtype, order: Order) -> int:
    """`pack(panel, b, depth, columns, depth_step, column_step)`, with steps in bytes.

    The panel's rows are `columns` rounded up to whole vectors.
    """
    f = Function(POINTER, POINTER, I64, I64, I64, I64)
    panel, b, depth, columns, depth_step, column_step = f.arguments
    lanes, size = lanes_of(dtype), dtype.itemsize
    kind = Type(computed_as(dtype), lanes)
    pitch = (columns + (lanes - 1) & -lanes) * size

    def read(places: list[Value], access: Access, count: Value) -> list[Value]:
        offsets = vectors.lane_offsets(f, column_step, lanes)

        def load(mask: Value | None) -> list[Value]:
            return [vectors.read(f, kind, place, access, offsets, mask) for place in places]

        return f.either(
            count >= lanes, lambda: load(None), lambda: load(vectors.first_lanes(f, count, lanes))
        )

    if order is Order.DEPTH:
        with f.loop(0, columns, lanes) as j:
            starts = [b + f.smaller(j + i, columns - 1) * column_step for i in range(lanes)]
            with f.loop(0, depth, lanes) as k:
                block = read([start + k * size for start in starts], Access.ADJACENT, depth - k)
                place = panel + (k * pitch + j * size)
                for row in _transposed(f, block):
                    f.store(row, place)
                    place += pitch
    else:
        access = Access.ADJACENT if order is Order.COLUMNS else Access.STRIDED
        with f.loop(0, depth) as k, f.loop(0, columns, lanes) as j:
            (row,) = read([b + (k * depth_step + j * column_step)], access, columns - j)
            f.store(row, panel + (k * pitch + j * size))
    return compiler.load(f)


def _transposed(f: Function, rows: list[Value]) -> list[Value]:
    """A square of vectors, transposed by swapping off-diagonal blocks of each size in turn."""
    lanes, rows = len(rows), list(rows)
    for block in (1 << bit for bit in range(lanes.bit_length() - 1)):
        upper = [lanes + i - block if i & block else i for i in range(lanes)]
        lower = [lanes + i if i & block else i + block for i in range(lanes)]
        for i in (i for i in range(lanes) if not i & block):
            a, b = rows[i], rows[i + block]
            rows[i], rows[i + block] = f.shuffle(a, b, upper), f.shuffle(a, b, lower)
    return rows


@memoized()
def compile_tile(dtype: Dtype, width: int, watches: bool = False) -> int:
    """`tile(out, addend, a, depth_step, ahead, rows, panel, depth)`: `out = a @ panel + addend`.

    `out`, `addend`, `a` and `ahead` are each an address and a step between rows. The tile is
    `width` vectors wide. Rows past the last repeat it, and store the same values to the same place.
    While it works it prefetches a column of lines from `ahead`, one for each `UNROLL` of depth.
    It prefetches `out` too; or, if it `watches`, `WATCHED` other matrices in its stead. Two more
    arguments then give a list of their addresses, and the step between their rows.
    """
    f = Function(*[POINTER, I64] * 3, I64, POINTER, I64, I64, POINTER, I64, POINTER, I64)
    out, out_step, addend, addend_step, a, row_step, depth_step = f.arguments[:7]
    ahead, ahead_step, rows, panel, depth, watchlist, watched_step = f.arguments[7:]
    scalar, nbytes = Type(computed_as(dtype)), compiler.host().vector_bytes
    kind = Type(scalar.element, lanes_of(dtype))
    indices = [f.smaller(rows - 1, i) for i in range(TILE_ROWS)]
    starts = [a + i * row_step for i in indices]
    sums = [[Variable(f.constant(0, kind)) for _ in range(width)] for _ in indices]
    lines = -(-width * nbytes // 64)
    offset, row_of_b, line = Variable(f.constant(0)), Variable(panel), Variable(ahead)

    def step() -> None:
        right = [f.load(kind, row_of_b.value + j * nbytes) for j in range(width)]
        for start, row in zip(starts, sums, strict=True):
            left = f.splat(f.load(scalar, start + offset.value), kind.lanes)
            for vector, total in zip(right, row, strict=True):
                total.value = f.intrinsic("fmuladd", left, vector, total.value)
        offset.value += depth_step
        row_of_b.value += width * nbytes

    with f.loop(0, depth // UNROLL) as turn:
        # One line at a time: all at once, they would take every slot for a cache miss.
        part = turn // lines * (watched_step if watches else out_step) + turn % lines * 64
        for n in range(WATCHED if watches else 1):
            f.prefetch((f.load(POINTER, watchlist + n * 8) if watches else out) + part, 1 + watches)
        f.prefetch(line.value, level=2)
        line.value += ahead_step
        for _ in range(UNROLL):
            step()
    with f.loop(0, depth % UNROLL):
        step()

    # All loads come before any store, since `addend` may be `out`.
    for i, row in zip(indices, sums, strict=True):
        place = addend + i * addend_step
        for j, total in enumerate(row):
            total.value = f.binary("fadd", total.value, f.load(kind, place + j * nbytes))
    for i, row in zip(indices, sums, strict=True):
        place = out + i * out_step
        for j, total in enumerate(row):
            f.store(total.value, place + j * nbytes)
    return compiler.load(f)
