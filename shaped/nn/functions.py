"""The losses, with their `try_` twins."""

from shaped.result import twin
from shaped.tensor.ops.losses import cross_entropy, mse_loss

__all__ = ["cross_entropy", "mse_loss", "try_cross_entropy", "try_mse_loss"]

try_cross_entropy = twin(cross_entropy)
try_mse_loss = twin(mse_loss)
