"""Initial weights are drawn from the distributions that PyTorch draws from."""

import pytest
import torch
from scipy.stats import ks_2samp

from shaped import Cpu, nn


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("uniform_", {"a": -1, "b": 3}),
        ("normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"mean": 1, "std": 2}),
        ("trunc_normal_", {"std": 0.5, "a": 0.5, "b": 1}),
        ("xavier_uniform_", {"gain": 2}),
        ("xavier_normal_", {}),
        ("kaiming_uniform_", {"a": 0.5}),
        ("kaiming_normal_", {"mode": "fan_out", "nonlinearity": "tanh"}),
        ("orthogonal_", {"gain": 3}),
    ],
)
def test_initialisers_draw_from_the_same_distribution(name, options):
    torch.manual_seed(0)
    mine, theirs = nn.Parameter(Cpu().zeros((40, 90, 3, 3))), torch.empty(40, 90, 3, 3)
    getattr(nn.init, name)(mine, **options)
    getattr(torch.nn.init, name)(theirs, **options)
    assert ks_2samp(mine.numpy().ravel(), theirs.numpy().ravel()).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "peer", "args"),
    [
        ("Linear", "Linear", (90, 400)),
        ("Embedding", "Embedding", (90, 40)),
        ("MultiHeadAttention", "MultiheadAttention", (60, 4)),
        ("LSTM", "LSTM", (30, 70)),
        ("BatchNorm2d", "BatchNorm2d", (8,)),
    ],
)
def test_layers_start_as_theirs_do(name, peer, args):
    torch.manual_seed(0)
    mine, theirs = getattr(nn, name)(*args), getattr(torch.nn, peer)(*args)
    for path, x in (mine.parameters() | mine.buffers()).items():
        assert ks_2samp(x.numpy().ravel(), theirs.state_dict()[path].ravel()).pvalue > 1e-3, path
