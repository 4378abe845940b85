"""One GAN step."""

import shaped
from shaped import Cpu, Dim, Tensor, nn, optim


class Batch(Dim): ...


class Noise(Dim): ...


class Hidden(Dim): ...


class Pixels(Dim): ...


gen = nn.Linear(Noise(4), Hidden(16)) >> nn.ReLU() >> nn.Linear(Hidden(16), Pixels(9)) >> nn.Tanh()
disc = nn.Linear(Pixels(9), Hidden(16)) >> nn.ReLU() >> nn.Dropout(0.3) >> nn.Linear(Hidden(16), 1)
opt_g, opt_d = optim.Adam(gen, lr=2e-4), optim.Adam(disc, lr=2e-4)


def judge(x: Tensor[tuple[Batch, Pixels]], label: float) -> Tensor[tuple[()]]:
    score = disc(x).squeeze(1)
    return nn.bce_with_logits(score, x.device.full(score.shape, label, score.dtype))


@shaped.jit
def step(real: Tensor[tuple[Batch, Pixels]]) -> tuple[Tensor[tuple[()]], Tensor[tuple[()]]]:
    fake = gen.forward_mut(real.device.normal((real.shape[0], Noise(4)), real.dtype))
    with disc.training():
        d_loss = judge(real, 1.0) + judge(fake.detach(), 0.0)
    opt_d.update(d_loss.backward())
    with disc.training():
        g_loss = judge(fake, 1.0)
    opt_g.update(g_loss.backward())
    return d_loss, g_loss


print([t.item() for t in step(Cpu().normal((Batch(8), Pixels(9))))])
