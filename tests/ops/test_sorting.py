"""Sorting, on rows that are longer than the op table's."""

import numpy as np
import pytest

import shaped
from shaped import Cpu, f32, i64


@pytest.mark.parametrize("dtype", [f32, i64])
@pytest.mark.parametrize("shape", [(1000,), (3, 257), (5, 64), (70, 33)])
def test_it_is_numpys_stable_sort(dev, shape, dtype):
    array = np.random.default_rng(0).integers(-20, 20, shape)
    x = dev.tensor(array, dtype)
    for sort in (shaped.sort, shaped.jit(shaped.sort)):
        for _ in range(2):  # The second call of a jitted function replays it.
            values, indices = sort(x)
            assert indices.tolist() == np.argsort(array, kind="stable").tolist()
            assert values.tolist() == np.sort(array).tolist()
    best = np.argsort(-array, kind="stable")[..., :30]
    assert x.topk(30)[1].tolist() == best.tolist()


def test_every_order_of_three_is_drawn_about_as_often():
    shaped.seed(0)
    draws = [Cpu().randperm(3).tolist() for _ in range(1200)]
    orders, counts = np.unique(draws, axis=0, return_counts=True)
    assert np.sort(orders).tolist() == [[0, 1, 2]] * 6
    assert abs(counts - 200).max() < 4 * np.sqrt(200)
