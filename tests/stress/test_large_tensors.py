"""More than 2**31 elements, or 2**32 bytes. They take minutes, and up to 7 GiB."""

import os

import numpy as np
import pytest

import shaped
from shaped import Cpu, bf16, f32, i8, u8

pytestmark = pytest.mark.skipif(
    os.environ.get("SHAPED_TEST_DEPTH") != "full", reason="needs SHAPED_TEST_DEPTH=full"
)

N = 2**31 + 77


@pytest.fixture
def dev():
    yield Cpu(threads=2)
    Cpu(threads=2).release_memory()


@pytest.fixture
def spike(dev):
    """Ones, but for a 9 near the end."""
    return dev.ones((), u8).broadcast_to((N - 3,)).concat(dev.tensor([9, 1, 1], u8), 0)


def test_maps_and_copies(spike):
    assert (spike + spike)[-4:].tolist() == [2, 18, 2, 2]
    assert (spike.flip(0) * 3)[:4].tolist() == [3, 3, 27, 3]
    assert spike.roll(5, 0)[:4].tolist() == [1, 1, 9, 1]
    assert spike.numpy()[-3] == 9


def test_folds(dev, spike):
    assert (spike.max().item(), spike.argmax().item()) == (9, N - 3)
    assert spike.sum().item() == (N + 8) % 256
    assert spike[-(2**31) :].reshape((2**21, 2**10)).max(1).argmax().item() == 2**21 - 1
    assert spike[-(2**31) :].reshape((2**10, 2**21)).max(0).argmax().item() == 2**21 - 3
    assert dev.ones(()).broadcast_to((2**32 + 2**10,)).sum().item() == 2**32 + 2**10


def test_ranks_past_32_bits(dev):
    row = dev.full((), -2, i8).broadcast_to((2**32,)).concat(dev.tensor([-1, 7, -2], i8), 0)
    assert row.topk(3)[1].tolist() == [2**32 + 1, 2**32, 0]


def test_gather_and_scan(dev, spike):
    assert spike.take(0, dev.tensor([N - 3, N - 2, 0])).tolist() == [9, 1, 1]
    with pytest.raises(IndexError, match=f"index {N} is out of range"):
        spike.take(0, dev.tensor([N]))
    assert spike.reshape((1, N)).take(0, dev.tensor([0]))[0, -3].item() == 9
    assert spike.cumsum()[-4:].tolist() == [(N + more) % 256 for more in (-3, 6, 7, 8)]


def test_random_numbers_do_not_repeat(dev):
    x = shaped.nn.Dropout(0.5).forward_mut(dev.ones((), bf16).broadcast_to((N,)))
    assert 0.8 < x[-1000:].astype(f32).mean().item() < 1.2
    assert x[2**31 :].tolist() != x[:77].tolist()


def test_a_product(dev):
    rows = 2**20 + 50
    left = dev.arange(rows, dtype=f32).reshape((rows, 1)).broadcast_to((rows, 2))
    product = left @ dev.ones((2, 1030))
    assert product[-2:, -1].tolist() == [2 * (rows - 2), 2 * (rows - 1)]
    assert (product.mT @ dev.ones((rows, 2)))[-1, -1].item() == pytest.approx(
        rows * (rows - 1), 1e-3
    )


@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (32, 32), (32, 1)])
def test_convolutions(dev, channels, groups):
    batch, side = 33, 1024
    image = dev.arange(batch, dtype=f32).reshape((batch, 1, 1, 1))
    image = image.broadcast_to((batch, channels, side, side))
    features = image.conv2d(dev.ones((32, channels // groups, 3, 3)), padding=1, groups=groups)
    corner = np.array([[9, 6], [6, 4]]) * (batch - 1) * (channels // groups)
    np.testing.assert_array_equal(features[-1, -1, -2:, -2:].numpy(), corner)
    assert features.max_pool2d(4)[-1, -1, -1, -1].item() == corner.max()
