"""A double-DQN step with a Polyak-averaged target network."""

import copy

import shaped
from shaped import Cpu, Dim, Tensor, bool_, i64, nn, optim


class Batch(Dim): ...


class Obs(Dim): ...


class Hidden(Dim): ...


class Actions(Dim): ...


online = nn.Linear(Obs(4), Hidden(16)) >> nn.ReLU() >> nn.Linear(Hidden(16), Actions(2))
target = copy.deepcopy(online)
opt = optim.Adam(online, lr=1e-3)


@shaped.jit
def step(
    s: Tensor[tuple[Batch, Obs]],
    a: Tensor[tuple[Batch], i64],
    r: Tensor[tuple[Batch]],
    s2: Tensor[tuple[Batch, Obs]],
    done: Tensor[tuple[Batch], bool_],
) -> Tensor[tuple[()]]:
    best = online(s2).argmax(Actions)
    y = r + 0.99 * target(s2).pick(Actions, best).masked_fill(done, 0.0)
    with online.training():
        loss = nn.mse_loss(online(s).pick(Actions, a), y.detach())
    opt.update(loss.backward())
    return loss


def polyak(tau: float) -> None:
    fresh = online.parameters()
    for path, p in target.parameters().items():
        p.assign(p * (1 - tau) + fresh[path] * tau)


dev, b = Cpu(), Batch(8)
print(
    step(
        dev.normal((b, Obs(4))),
        dev.zeros((b,), i64),
        dev.ones((b,)),
        dev.normal((b, Obs(4))),
        dev.zeros((b,), bool_),
    ).item()
)
polyak(0.01)
