"""Writing a `Program` step by step."""

from shaped.ir.primitives import SCRATCH, Primitive, Program, Ref, Step, aligned


class Draft:
    """The steps so far, and the scratch memory that they have been promised."""

    def __init__(self) -> None:
        self._steps: list[Step] = []
        self._scratch = 0

    def reserve(self, nbytes: int) -> Ref:
        """A place in scratch memory."""
        place = Ref(SCRATCH, self._scratch)
        self._scratch += aligned(nbytes)
        return place

    def add(self, primitive: Primitive, *buffers: Ref, numbers: int = 0) -> None:
        """Append a step, which is passed the first `numbers` of the program's numbers."""
        self._steps.append(Step(primitive, buffers, tuple(range(numbers))))

    def program(self) -> Program:
        """All the steps."""
        return Program(tuple(self._steps), self._scratch)
