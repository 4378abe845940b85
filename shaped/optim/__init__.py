"""Optimizers. Their defaults and their arithmetic are PyTorch's."""

from shaped.optim.adam import Adam, AdamW
from shaped.optim.optimizer import Optimizer
from shaped.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
