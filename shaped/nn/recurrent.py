"""`GRU` and `LSTM`, with PyTorch's parameter names, layouts and gate order."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, Literal, TypeAlias, TypeVar, overload

from shaped import dims, dtypes
from shaped.dims import Sum, describe
from shaped.dtypes import Integer, i64
from shaped.errors import ShapeError
from shaped.formulas import recurrent as formulas
from shaped.nn.connections import Ports
from shaped.nn.module import Module
from shaped.nn.parameter import Parameter
from shaped.nn.typevars import D, F, In, N, Out, Q
from shaped.shapes import matching
from shaped.tensor.cpu import Cpu
from shaped.tensor.lifting import Pointwise
from shaped.tensor.observing import observer
from shaped.tensor.ops import noise
from shaped.tensor.ops.arithmetic import add
from shaped.tensor.ops.conversion import astype
from shaped.tensor.ops.creation import arange, zeros
from shaped.tensor.ops.joining import concat, stack
from shaped.tensor.ops.logic import lt, where
from shaped.tensor.ops.products import linear
from shaped.tensor.ops.slicing import unbind
from shaped.tensor.ops.views import broadcast_to, regrouped
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import Value, spec_of

Hidden = TypeVar("Hidden", bound=Literal[0] | int)
Inputs = TypeVar("Inputs", bound=Literal[0] | int)
Units = TypeVar("Units", bound=Literal[0] | int)
"""A constructor's own variables, which its `self` hands to the class's."""

State: TypeAlias = Tensor[tuple[int, N, Hidden], F, D]
"""For each layer and direction in turn, the state of each example."""


class _Recurrent(Module, Generic[In, Hidden, Out]):
    """Runs a cell along the positions, for each layer and direction."""

    _GATES: ClassVar[int]
    _STATES: ClassVar[int]

    def __init__(
        self,
        inputs: int,
        hidden: int,
        /,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        name = type(self).__name__
        self._inputs, self._hidden = dims.as_size(name, inputs), dims.as_size(name, hidden)
        if not dims.as_size(name, num_layers):
            raise ShapeError(name, "needs at least one layer")
        self.num_layers, self.bidirectional = int(num_layers), bool(bidirectional)
        self.dropout = noise.probability(name, dropout)
        self._outputs = dims.sum_of(hidden, hidden) if bidirectional else hidden
        gates, bound = int(self._GATES * hidden), 1 / math.sqrt(hidden or 1)
        for layer in range(num_layers):
            shapes = {
                "weight_ih": (gates, self._outputs if layer else inputs),
                "weight_hh": (gates, hidden),
            }
            biases = {"bias_ih": (gates,), "bias_hh": (gates,)} if bias else {}
            for suffix in self._suffixes(layer):
                for role, shape in (*shapes.items(), *biases.items()):
                    setattr(
                        self, role + suffix, Parameter(Cpu().uniform(shape, low=-bound, high=bound))
                    )

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def _linear(self, x: Value, side: str, suffix: str) -> Value:
        """Each gate's share from the input or from the state, as (..., gates, Hidden)."""
        y = linear(
            x, getattr(self, f"weight_{side}{suffix}"), getattr(self, f"bias_{side}{suffix}", None)
        )
        return regrouped(y, (*y._spec.shape[:-1], self._GATES, self._hidden))

    def _cell(
        self, from_input: Value, from_state: Value, state: Sequence[Value]
    ) -> Sequence[Value]:
        """The next state. Its first part is the output."""
        raise NotImplementedError

    def _run(self, x: Value, initial: Sequence[Value] | None, lengths: Value | None) -> Any:
        name = type(self).__name__
        spec = spec_of(name, x)
        if (
            len(spec.shape) != 3
            or dims.unify(spec.shape[2], self._inputs) is None
            or not spec.shape[1]
        ):
            layout = f"(batch, one or more positions, {dims.describe_dim(self._inputs)})"
            raise ShapeError(name, f"takes {layout}, not {describe(spec.shape)}", spec.shape)
        batch, positions, _ = spec.shape
        shape = (self.num_layers * (1 + self.bidirectional), batch, self._hidden)
        if initial is None:
            initial = [zeros(spec.device, shape, spec.dtype)] * self._STATES
        for part in initial:
            matching.same(f"{name}: state", spec_of(name, part).shape, shape)
        starts = zip(*(unbind(regrouped(part, shape)) for part in initial), strict=True)
        running = None if lengths is None else _running(name, lengths, batch, positions)

        finals = []
        for layer in range(self.num_layers):
            if layer and self.dropout and self.is_stochastic:
                x = noise.dropout(x, self.dropout)
            passes = [
                self._pass(x, suffix, next(starts), running) for suffix in self._suffixes(layer)
            ]
            finals += [final for _, final in passes]
            x = concat(passes[0][0], passes[1][0], -1) if self.bidirectional else passes[0][0]
        return x, *(stack(parts) for parts in zip(*finals, strict=True))

    def _pass(
        self, x: Value, suffix: str, state: Sequence[Value], running: Value | None
    ) -> tuple[Value, Sequence[Value]]:
        """One layer in one direction: its outputs, and its last state. Export sees one op."""
        roles = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
        weights = [getattr(self, role + suffix) for role in roles if hasattr(self, role + suffix)]
        output = x._spec.dense((*x._spec.shape[:2], self._hidden))
        y, *final = observer().looped(
            "gru" if self._STATES == 1 else "lstm",
            {"reverse": suffix.endswith("reverse")},
            (x, *state, *weights, *([] if running is None else [running])),
            (output, *(part._spec.dense() for part in state)),
            lambda: self._steps(x, suffix, state, running),
        )
        return y, final

    def _steps(
        self, x: Value, suffix: str, state: Sequence[Value], running: Value | None
    ) -> Sequence[Value]:
        steps = unbind(self._linear(x, "ih", suffix), 1)
        active = () if running is None else unbind(running, 1)
        outputs = list(steps)
        for t in range(len(steps))[:: -1 if suffix.endswith("reverse") else 1]:
            new = self._cell(steps[t], self._linear(state[0], "hh", suffix), state)
            state = (
                [where(active[t], *pair) for pair in zip(new, state, strict=True)]
                if active
                else new
            )
            outputs[t] = state[0]
        y = regrouped(stack(outputs, axis=1), (*x._spec.shape[:2], self._hidden))
        return y if running is None else where(running, y, 0), *state

    def _ports(self) -> Ports:
        return Ports((self._inputs,), ())


def _running(name: str, lengths: Value, batch: int, positions: int) -> Value:
    """Whether each position of each example is before its end: (batch, positions, One)."""
    spec = spec_of(name, lengths)
    dtypes.require(name, spec.dtype, Integer, "tensor of lengths")
    matching.same(f"{name}: lengths", spec.shape, (batch,))
    ends = broadcast_to(
        regrouped(astype(lengths, i64), (int(batch), 1)), (int(batch), int(positions))
    )
    return regrouped(lt(arange(spec.device, int(positions)), ends), (batch, positions, dims.ONE))


_gru = Pointwise(formulas.gru)
_lstm_cell = Pointwise(formulas.lstm_cell)
_lstm_output = Pointwise(formulas.lstm_output)


class GRU(_Recurrent[In, Hidden, Out]):
    """Gated recurrent units. If `bidirectional`, an output is `Sum[Hidden, Hidden]` wide."""

    _GATES, _STATES = 3, 1

    @overload
    def __init__(
        self: "GRU[Inputs, Units, Units]",
        inputs: Inputs,
        hidden: Units,
        /,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: Literal[False] = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "GRU[Inputs, Units, Sum[Units, Units]]",
        inputs: Inputs,
        hidden: Units,
        /,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: Literal[True],
    ) -> None: ...
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)

    def forward(
        self,
        x: Tensor[tuple[N, Q, In], F, D],
        /,
        state: State[N, Hidden, F, D] | None = None,
        *,
        lengths: Tensor[tuple[N], Integer, D] | None = None,
    ) -> tuple[Tensor[tuple[N, Q, Out], F, D], State[N, Hidden, F, D]]:
        """The last layer's output at each position, and the final state. `state` starts at 0.

        With `lengths`, each example's state stops at its own end, and its later outputs are 0.
        """
        y, h = self._run(x, None if state is None else [state], lengths)
        return y, h

    def _cell(
        self, from_input: Value, from_state: Value, state: Sequence[Value]
    ) -> Sequence[Value]:
        return [_gru(*unbind(from_input, 1), *unbind(from_state, 1), *state)]


class LSTM(_Recurrent[In, Hidden, Out]):
    """Long short-term memory. If `bidirectional`, an output is `Sum[Hidden, Hidden]` wide."""

    _GATES, _STATES = 4, 2

    @overload
    def __init__(
        self: "LSTM[Inputs, Units, Units]",
        inputs: Inputs,
        hidden: Units,
        /,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: Literal[False] = False,
    ) -> None: ...
    @overload
    def __init__(
        self: "LSTM[Inputs, Units, Sum[Units, Units]]",
        inputs: Inputs,
        hidden: Units,
        /,
        num_layers: int = 1,
        *,
        bias: bool = True,
        dropout: float = 0.0,
        bidirectional: Literal[True],
    ) -> None: ...
    def __init__(self, *args: Any, **settings: Any) -> None:
        super().__init__(*args, **settings)

    def forward(
        self,
        x: Tensor[tuple[N, Q, In], F, D],
        /,
        state: tuple[State[N, Hidden, F, D], State[N, Hidden, F, D]] | None = None,
        *,
        lengths: Tensor[tuple[N], Integer, D] | None = None,
    ) -> tuple[
        Tensor[tuple[N, Q, Out], F, D], tuple[State[N, Hidden, F, D], State[N, Hidden, F, D]]
    ]:
        """The last layer's output at each position, and the final hidden and cell states.

        With `lengths`, each example's state stops at its own end, and its later outputs are 0.
        """
        if state is not None and (not isinstance(state, tuple | list) or len(state) != 2):
            raise TypeError("LSTM: the state is a pair of tensors: (hidden, cell)")
        y, h, c = self._run(x, state, lengths)
        return y, (h, c)

    def _cell(
        self, from_input: Value, from_state: Value, state: Sequence[Value]
    ) -> Sequence[Value]:
        *gates, output = unbind(add(from_input, from_state), 1)
        cell = _lstm_cell(*gates, state[1])
        return _lstm_output(output, cell), cell
