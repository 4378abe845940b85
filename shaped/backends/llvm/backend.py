"""Linking primitives into programs that run in one native call."""

import array
import operator
import struct
from collections.abc import Sequence

from shaped.backends.host import HostBackend
from shaped.backends.llvm import indexing, long_folds, map_plan, matmul, workers
from shaped.backends.llvm.frames import CHUNK, TASKS, Launch
from shaped.dtypes import f64
from shaped.errors import KernelError, bad_index
from shaped.ir.backend import Kernel
from shaped.ir.memory import Buffer
from shaped.ir.primitives import (
    SCRATCH,
    Gather,
    Map,
    Matmul,
    Primitive,
    Program,
    Ref,
    Scan,
    Scatter,
    Step,
)

_address = operator.attrgetter("address")


class LlvmBackend(HostBackend):
    """Runs primitives as machine code, on up to `threads` threads, without the GIL."""

    def __init__(self, threads: int, memory_limit: int | None = None) -> None:
        super().__init__(memory_limit)
        self.threads = threads

    def lower(self, primitive: Primitive) -> Program | None:
        match primitive:
            case Map():
                return long_folds.in_pieces(primitive)
            case Matmul():
                return matmul.lower(primitive)
        return super().lower(primitive)

    def launch(self, primitive: Primitive) -> Launch:
        """The code and the geometry of a primitive that `lower` leaves as it is."""
        match primitive:
            case Map():
                return map_plan.launch(primitive)
            case Matmul():
                return matmul.launch(primitive, self.threads)
            case Gather():
                return indexing.gather(primitive)
            case Scatter():
                return indexing.scatter(primitive)
            case Scan():
                return indexing.scan(primitive)
        raise KernelError(f"the native backend has no kernel for {type(primitive).__name__}")

    def build(self, primitive: Primitive) -> Kernel:
        buffers, numbers = range(len(primitive.layouts)), range(len(primitive.number_types))
        step = Step(primitive, tuple(map(Ref, buffers)), tuple(numbers))
        return self.link(Program((step,)))

    def link(self, program: Program) -> Kernel:
        buffer_count, number_types = program.slots, program.number_types
        # The slots: the fault word, the buffers, the scratch memory if any, and the numbers.
        first_number = 1 + buffer_count + bool(program.scratch)
        words, launches, helpers = [0, 0], [], 0
        for step in program.steps:
            launch = self.launch(step.primitive)
            if launch.tasks:
                places = [(1 + (buffer_count if i == SCRATCH else i), at) for i, at in step.buffers]
                frame = launch.frame(places, [first_number + i for i in step.numbers], self.threads)
                helpers = self.threads - 1 if frame[CHUNK] < frame[TASKS] else helpers
                words += frame
                launches.append(launch)
        words[:2] = len(launches), helpers
        frames = array.array("q", words).tobytes()
        formats = "".join("d" if dtype is f64 else "q" for dtype in number_types)
        pack = struct.Struct(f"8x{first_number - 1}Q{formats}").pack
        scratch = self.pool.allocator(program.scratch) if program.scratch else None
        pool = workers.pool()
        run = pool.run

        def kernel(buffers: Sequence[Buffer], numbers: Sequence[float]) -> None:
            if helpers:
                pool.hire(helpers)
            if scratch:
                buffers = (*buffers, scratch())
            # A new bytes object, which nothing else can see: a kernel may write its first word.
            slots = pack(*map(_address, buffers), *numbers)
            if failed := run(frames, slots):
                op, size = launches[failed - 1].checks or ("", 0)
                raise bad_index(op, struct.unpack_from("q", slots)[0], size)

        return kernel
