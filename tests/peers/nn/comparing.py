"""Drawing a configuration, and comparing its results and gradients with PyTorch's."""

import random

import numpy as np
import pytest
import torch

from shaped import Cpu, f64, nn

seeds = pytest.mark.parametrize("seed", range(5))


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        torch.manual_seed(seed)

    def size(self, least=1, most=6):
        return self.randint(least, most)

    def sizes(self, least, most):
        return [self.size(2, 4) for _ in range(self.randint(least, most))]

    def flag(self):
        return self.random() < 0.5


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def ours(x):
    if isinstance(x, tuple):
        return tuple(map(ours, x))
    if not isinstance(x, torch.Tensor):
        return x
    tensor = Cpu().tensor(x.detach().numpy())
    return tensor.trace() if x.requires_grad else tensor


def flat(x):
    return [y for part in x for y in flat(part)] if isinstance(x, tuple | list) else [x]


def close(got, expected, name=""):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(got.numpy(), expected, 1e-8, 1e-9, err_msg=name, strict=True)


def twins(mine, theirs):
    """Both modules in f64, with the same random state."""
    variables = mine.astype(f64).parameters() | mine.buffers()
    assert variables.keys() == theirs.double().state_dict().keys()
    for name, value in theirs.state_dict().items():
        if value.is_floating_point():
            value.uniform_(0.5, 1.5) if "var" in name else value.normal_(std=0.5)
        variables[name].assign(ours(value))
    return mine, theirs


def compare(mine, theirs, *args, modules=None, stochastic=True):
    """Results, and the gradients of a random projection of them in arguments and parameters."""
    module, peer = modules or (mine, theirs)
    if not isinstance(module, nn.Module):
        module, peer = nn.Chain(), torch.nn.Identity()
    converted = {id(x): ours(x) for x in args}
    my_args = [converted[id(x)] for x in args]
    peer.train(stochastic)
    with module.training(stochastic=stochastic):
        got, expected = flat(mine(*my_args)), flat(theirs(*args))
    loss = peer_loss = 0
    for y, peer_y in zip(got, expected, strict=True):
        close(y, peer_y)
        direction = torch.randn_like(peer_y)
        loss, peer_loss = loss + (y * ours(direction)).sum(), peer_loss + (peer_y * direction).sum()
    leaves = {
        f"argument {i}": pair
        for i, pair in enumerate(zip(flat(my_args), flat(args), strict=True))
        if getattr(pair[1], "requires_grad", False)
    }
    leaves |= {name: (p, peer.get_parameter(name)) for name, p in module.parameters().items()}
    grads = loss.backward()
    peer_grads = torch.autograd.grad(peer_loss, [leaf for _, leaf in leaves.values()])
    for (name, (leaf, _)), peer_grad in zip(leaves.items(), peer_grads, strict=True):
        close(grads[leaf], peer_grad, name)
    for name, buffer in module.buffers().items():
        close(buffer, peer.get_buffer(name), name)
