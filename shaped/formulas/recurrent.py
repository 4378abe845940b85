"""The gates of recurrent cells. Each argument is a gate's input, before its activation."""

from shaped.formulas.activations import sigmoid
from shaped.ir.scalar import Scalar, tanh


def gru(
    x_reset: Scalar,
    x_update: Scalar,
    x_new: Scalar,
    h_reset: Scalar,
    h_update: Scalar,
    h_new: Scalar,
    h: Scalar,
) -> Scalar:
    """The next state. The reset gate acts after the state's projection, as in PyTorch."""
    new = tanh(x_new + sigmoid(x_reset + h_reset) * h_new)
    return new + sigmoid(x_update + h_update) * (h - new)


def lstm_cell(input: Scalar, forget: Scalar, candidate: Scalar, cell: Scalar) -> Scalar:
    """The next cell state."""
    return sigmoid(forget) * cell + sigmoid(input) * tanh(candidate)


def lstm_output(output: Scalar, cell: Scalar) -> Scalar:
    """The next hidden state, from the next cell state."""
    return sigmoid(output) * tanh(cell)
