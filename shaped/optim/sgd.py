"""Stochastic gradient descent."""

from shaped.formulas import updates
from shaped.nn.module import Module
from shaped.optim import fused
from shaped.optim.optimizer import Optimizer, Unused


class SGD(Optimizer):
    """Gradient descent, with optional momentum, Nesterov's look-ahead and an L2 penalty."""

    def __init__(
        self,
        model: Module,
        /,
        *,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        unused: Unused = "raise",
    ) -> None:
        super().__init__(model, lr=lr, unused=unused)
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD: nesterov needs a momentum, and no dampening")
        self.momentum = self._bounded("momentum", momentum)
        self.dampening = self._bounded("dampening", dampening)
        self.weight_decay = self._bounded("weight_decay", weight_decay)
        self.nesterov = nesterov

    def _formula(self) -> tuple[fused.Update, int]:
        return (updates.momentum, 1) if self.momentum else (updates.sgd, 0)

    def _numbers(self, step: int) -> tuple[float, ...]:
        if not self.momentum:
            return self.lr, self.weight_decay
        take = 1.0 if step == 1 else 1 - self.dampening
        return self.lr, self.weight_decay, self.momentum, take, float(self.nesterov)
