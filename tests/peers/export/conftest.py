import pytest

import shaped
from examples import digits as example


@pytest.fixture(scope="session")
def digits():
    """The trained model of the digits example, its training images, and the held-out data."""
    shaped.seed(0)
    model, (training, held_out) = example.Mlp(), example.digits(shaped.Cpu())
    example.train(model, *training, epochs=30)
    return model, training[0], *held_out
