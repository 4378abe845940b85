"""Optimizers. Their defaults and their arithmetic are PyTorch's."""

from shaped.optim.adam import Adam, AdamW
from shaped.optim.groups import Group
from shaped.optim.optimizer import Optimizer
from shaped.optim.rmsprop import RMSprop
from shaped.optim.scaling import LossScale
from shaped.optim.schedules import Cosine, Schedule, Warmup
from shaped.optim.sgd import SGD

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Cosine",
    "Group",
    "LossScale",
    "Optimizer",
    "RMSprop",
    "Schedule",
    "Warmup",
]
