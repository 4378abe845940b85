"""The CNN example, on files in Fashion-MNIST's format whose class is a bright stripe's place."""

import gzip

import numpy as np
from PIL import Image

from examples import fashion_mnist
from shaped import Cpu


def test_it_learns_and_plots(tmp_path):
    rng = np.random.default_rng(0)
    for split, count in (("train", 1000), ("t10k", 100)):
        labels = rng.integers(0, 10, count, np.uint8)
        images = rng.integers(0, 100, (count, 28, 28), np.uint8)
        images[np.arange(count), 2 * labels + 4] = 255
        for name, header, array in (("images-idx3", 16, images), ("labels-idx1", 8, labels)):
            content = gzip.compress(bytes(header) + array.tobytes(), 1)
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(content)

    history = fashion_mnist.train(tmp_path, 5, Cpu())
    assert history[-1].test_accuracy > 0.95
    fashion_mnist.plot(history, tmp_path / "curve.png")
    with Image.open(tmp_path / "curve.png") as picture:
        assert picture.size == (800, 300)
