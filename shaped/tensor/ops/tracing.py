"""Starting a tape, leaving it, and walking back along it."""

from shaped import dtypes
from shaped.autodiff.tape import Node, Source, reverse
from shaped.dims import describe
from shaped.dtypes import Floating
from shaped.errors import ShapeError, TapeError
from shaped.tensor.gradients import Gradients, add_shares
from shaped.tensor.observing import observer
from shaped.tensor.ops.creation import ones
from shaped.tensor.value import Value, contents, new, spec_of


def trace(x: Value, /) -> Value:
    """`x` on a tape, so that `backward` gives its gradient. A tape that `x` is on goes on."""
    spec, source = spec_of("trace", x), x._source
    dtypes.require("trace", spec.dtype, Floating)
    if source is None or source.spent:
        past = x._history
        if isinstance(past, Node):
            source = Source(x, () if past.spent else (past,), past.marks)
        else:
            source = Source(x, (), past)
    return new(*contents(x), source)


def detach(x: Value, /) -> Value:
    """`x` as a constant: no gradient flows back through it, and none is missed."""
    spec_of("detach", x)
    return new(*contents(x))


def backward(x: Value, /, *, keep: bool = False, trace: bool = False) -> Gradients:
    """The gradients of this traced scalar. The tape is freed on the way, unless `keep`.

    With `trace` the gradients are traced too, for a second `backward`, and the tape is kept.
    """
    spec, root = spec_of("backward", x), x._history
    if spec.shape:
        problem = f"needs a scalar, not {describe(spec.shape)}. Reduce it with sum or mean."
        raise ShapeError("backward", problem, spec.shape)
    dtypes.require("backward", spec.dtype, Floating)
    if not isinstance(root, Node):
        raise TapeError(
            "backward: this tensor is not traced. Compute it inside `with model.training():`, or "
            "from a tensor that trace() returned, and without detach()."
        )
    seed = ones(spec.device, (), spec.dtype)
    if trace:
        seed._history = root.marks
    observer().reversed()
    found = reverse(root, seed, add_shares, keep=keep or trace, trace=trace)
    return Gradients({source.key: g for source, g in found.items()}, tuple(found), root.marks)
