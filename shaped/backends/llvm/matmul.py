"""Matrix products, cut into blocks that stay in cache and that threads can share.

They do not go to NumPy's BLAS. Its threads would compete with ours, it cannot be called from
inside a native program on every platform, and it repacks both operands, which small batches do not
repay. Here each element is summed in one order, whatever the number of threads.
"""

import math
from dataclasses import dataclass, replace

from shaped.backends.llvm import map_plan
from shaped.backends.llvm.frames import Launch
from shaped.backends.llvm.matmul_kernel import (
    MAX_DEPTH,
    MAX_ROWS,
    MAX_SLOTS,
    compile_product,
    edge_pitch,
)
from shaped.backends.llvm.matmul_tiles import (
    TILE_ROWS,
    WATCHED,
    Order,
    compile_pack,
    compile_tile,
    lanes_of,
    widest_panel,
)
from shaped.dtypes import Dtype, Floating, compute_type
from shaped.ir.layout import Layout, coalesce
from shaped.ir.primitives import (
    SCRATCH,
    Map,
    Matmul,
    MatmulThen,
    Primitive,
    Program,
    Ref,
    Step,
    aligned,
    copy,
)

_PANELS_PER_PACK = 3
"""The fewest panels that repay packing a block of A."""
_CACHED_BYTES = 1 << 18
"""A result smaller than this is likely to meet its finishing map's operands in cache."""


@dataclass(frozen=True)
class Finishing(Primitive):
    """A `MatmulThen` that the tiles suit. It has a buffer for partial sums after the product's."""

    product: Matmul
    finish: Map

    @property
    def number_types(self) -> tuple[Dtype, ...]:
        return self.finish.numbers


def lower_finished(work: MatmulThen) -> Program:
    """The program for a product and the map that finishes it."""
    product, finish = work.product, work.finish
    operands = len(finish.layouts) + len(finish.numbers)
    if lower(product) or len(product.out.sizes) > 2 or operands > MAX_SLOTS:
        return work.decompose()
    slots = list(map(Ref, range(len(work.layouts))))
    slots.insert(len(product.layouts) - 1, Ref(SCRATCH))
    step = Step(Finishing(product, finish), tuple(slots), tuple(range(len(finish.numbers))))
    return Program((step,), product.out.nbytes if product.a.sizes[-1] > MAX_DEPTH else 1)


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


def launch(work: Matmul, threads: int, finish: Map | None = None) -> Launch:
    """Each task is one panel's columns, for a block of rows of one matrix in the batch."""
    a, b, out = work.a, work.b, work.out
    dtype, (*batch, m, n), k = out.dtype, out.sizes, a.sizes[-1]
    lanes, size = lanes_of(dtype), dtype.itemsize
    columns = widest_panel() * lanes
    panels = -(-n // columns)
    layouts = (a, b, work.bias or out, out)
    loops = coalesce(batch, [x.strides for x in layouts])

    shares = -(-2 * threads // max(math.prod(batch) * panels, 1)) if threads > 1 else 1
    rows = _even_part(m, min(MAX_ROWS, max(-(-m // shares), 4 * TILE_ROWS)), TILE_ROWS)
    adjacent = {b.strides[-2]: Order.DEPTH, b.strides[-1]: Order.COLUMNS}
    # Walking a transposed A takes a new cache line, and soon a new page, at every step.
    packs_a = a.strides[-2] == 1 and a.strides[-1] > MAX_ROWS and panels >= _PANELS_PER_PACK
    watches = finish is not None and out.nbytes > _CACHED_BYTES
    last_width = -(-(n - (panels - 1) * columns) // lanes)
    widths = widest_panel() if panels > 1 else last_width, last_width
    words = [
        compile_pack(dtype, adjacent.get(1, Order.NEITHER)),
        *(compile_tile(dtype, x, True) if watches else compile_tile(dtype, x) for x in widths),
        compile_pack(dtype, Order.COLUMNS) if packs_a else 0,
        *(m, n, k, rows, _even_part(k, MAX_DEPTH, lanes), work.bias is not None),
        *(stride * size for x in layouts for stride in x.strides[-2:]),
    ]
    for loop in loops:
        words += [loop.size, *(step * size for step in loop.steps)]
    if finish is not None:
        words += _finishing_words(finish, columns)
    tasks, cycles = math.prod(batch) * -(-m // rows) * panels, out.elements * k / lanes / 1.5
    grain = _PANELS_PER_PACK if packs_a else 1
    return Launch(compile_product(dtype, len(loops)), tasks, cycles, words, grain=grain)


def _finishing_words(finish: Map, columns: int) -> list[int]:
    (m, n), (product, *others) = finish.sizes, finish.layouts
    like_product = [2 + i for i, x in enumerate(others) if x == product] or [1]
    watched = [product.strides[0] * product.dtype.itemsize, *(like_product * WATCHED)[:WATCHED]]
    steps = [stride * x.dtype.itemsize for x in others for stride in x.strides]
    buffers = [(1 + i, 0) for i in range(1 + len(others))]
    numbers = range(1 + len(buffers), 1 + len(buffers) + len(finish.numbers))

    starts, frames = [], list[int]()
    for height in (TILE_ROWS, m % TILE_ROWS or TILE_ROWS):
        for width in (min(columns, n), n % columns or columns):
            tile = Layout(product.dtype, (height, width), (edge_pitch(product.dtype), 1))
            _, *cut = (
                x._replace(sizes=tuple(map(min, x.sizes, tile.sizes))) for x in finish.layouts
            )
            inputs, outputs = (
                (tile, *cut[: len(finish.inputs) - 1]),
                tuple(cut[len(finish.inputs) - 1 :]),
            )
            part = replace(finish, sizes=tile.sizes, inputs=inputs, outputs=outputs)
            starts.append(len(watched) + 4 + len(steps) + len(frames))
            frames += map_plan.launch(part).frame(buffers, numbers, threads=1)
    return [*watched, *starts, *steps, *frames]


def _even_part(total: int, most: int, multiple: int) -> int:
    """The size of the fewest equal parts of about `most` that cover `total`."""
    part = -(-total // -(-total // most))
    return -(-part // multiple) * multiple
