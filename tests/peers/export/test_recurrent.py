"""`RNN`, `GRU` and `LSTM` become ONNX's own nodes, which take any length."""

import pytest

from shaped import nn
from tests.peers.export.serving import CPU, normal, served
from tests.peers.export.test_dynamic import Batch, Hidden, Seq, Width, stream
from tests.peers.export.test_tensorrt import built


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("plain", [True, False])
def test_a_recurrent_layer_takes_any_length(layer, plain, tmp_path):
    depth = (1,) if plain else (2, "relu") if layer is nn.RNN else (2,)
    rnn = layer(Hidden(8), Width(4), *depth, bias=not plain, bidirectional=not plain)

    def model(x, start, lengths):
        state = start if layer is not nn.LSTM else (start, -start)
        y, final = rnn(x) if plain else rnn(x, state, lengths=lengths)
        return y, *([final] if layer is not nn.LSTM else final)

    def arguments(seq, *lengths):
        start = normal(4, Batch(len(lengths)), Width(4))
        return stream(len(lengths), seq), start, CPU.tensor(lengths).named(Batch)

    file = served(tmp_path, model, arguments(3, 2), dynamic=(Batch, Seq))
    assert file.ops.count(layer.__name__) == (1 if plain else 4)
    for sizes in (1, 1), (9, 9, 4, 0, 8, 1), (2, 0, 0):
        file.agrees(model, *arguments(*sizes))


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_recurrent_layer_with_a_dynamic_length(layer, tmp_path):
    model = layer(8, 4, bidirectional=True)
    built(tmp_path, model, normal(Batch(2), Seq(5), 8), dynamic={Batch: (1, 4), Seq: (1, 16)})
