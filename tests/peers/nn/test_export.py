"""Layers that choose their ops by their input's size still export for any size."""

import pytest

from shaped import Dim, nn
from tests.peers.export.serving import normal, served


class Height(Dim): ...


@pytest.mark.parametrize("size", [1, (3, 2)])
def test_adaptive_pooling_of_any_height(size, tmp_path):
    pool = nn.AdaptiveAvgPool2d(size)
    file = served(tmp_path, pool, normal(2, 3, Height(6), 4), dynamic=(Height,))
    for height in 2, 7, 9:
        file.agrees(pool, normal(2, 3, Height(height), 4))
