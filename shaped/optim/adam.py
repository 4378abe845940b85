"""Adam and AdamW."""

import math

from shaped.formulas import updates
from shaped.nn.module import Module
from shaped.optim import fused
from shaped.optim.optimizer import Optimizer, Unused


class Adam(Optimizer):
    """Adam. Its `weight_decay` is an L2 penalty, added to the gradient."""

    def __init__(
        self,
        model: Module,
        /,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        unused: Unused = "raise",
    ) -> None:
        super().__init__(model, lr=lr, unused=unused)
        first, second = (self._bounded("each of betas", beta, below=1) for beta in betas)
        self.betas = first, second
        self.eps = self._bounded("eps", eps)
        self.weight_decay = self._bounded("weight_decay", weight_decay)

    def _formula(self) -> tuple[fused.Update, int]:
        return updates.adam, 2

    def _numbers(self, step: int) -> tuple[float, ...]:
        first, second = self.betas
        step_size, unbias = self.lr / (1 - first**step), 1 / math.sqrt(1 - second**step)
        return step_size, *self._decay(), 1 - first, 1 - second, unbias, self.eps

    def _decay(self) -> tuple[float, float]:
        """The L2 penalty, and the factor that shrinks the parameter."""
        return self.weight_decay, 1.0


class AdamW(Adam):
    """Adam, with a `weight_decay` that shrinks the parameters directly."""

    def __init__(
        self,
        model: Module,
        /,
        *,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        unused: Unused = "raise",
    ) -> None:
        super().__init__(
            model, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, unused=unused
        )

    def _decay(self) -> tuple[float, float]:
        return 0.0, 1 - self.lr * self.weight_decay
