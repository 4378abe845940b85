"""Learning-rate schedules. They keep no state, since the optimizer counts the steps."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TypeAlias

from shaped.optim.settings import bounded, whole

Schedule: TypeAlias = Callable[[int], float]
"""From the number of updates taken so far, the factor on every learning rate in the next."""


@dataclass(frozen=True)
class Warmup:
    """Rises in a straight line, from 1 / `steps` in the first update to 1 in update `steps`."""

    steps: int

    def __post_init__(self) -> None:
        whole("Warmup", "steps", self.steps, least=0)

    def __call__(self, taken: int, /) -> float:
        return (taken + 1) / self.steps if taken < self.steps else 1.0


@dataclass(frozen=True)
class Cosine:
    """Warms up, falls along half a cosine to `floor` after `steps` updates in all, and stays."""

    steps: int
    _: KW_ONLY
    warmup: int = 0
    floor: float = 0.0

    def __post_init__(self) -> None:
        whole("Cosine", "warmup", self.warmup, least=0)
        whole("Cosine", "steps, which include the warm-up,", self.steps, least=self.warmup + 1)
        bounded("Cosine", "floor", self.floor, below=1)

    def __call__(self, taken: int, /) -> float:
        if taken < self.warmup:
            return Warmup(self.warmup)(taken)
        progress = min((taken - self.warmup) / (self.steps - self.warmup), 1)
        return self.floor + (1 - self.floor) * (1 + math.cos(math.pi * progress)) / 2
