"""Small pieces that the shim's tests share, beyond those of the conformance scenarios."""

import torch
from torch import nn
from torch.optim import SGD

import amp_shim as amp
from tests.shim.conformance import scenarios
from tests.shim.conformance.scenarios import BIG, INF, LR, NAN, OK, batch, grid, linear, score

__all__ = ["BIG", "INF", "LR", "NAN", "OK", "batch", "grid", "linear", "score"]


class Run(scenarios.Run):
    """A model and an optimizer under the shim. Its default gradients are exact in float16."""

    def __init__(self, opt_level, model=None, optimizer=None, **options):
        super().__init__(amp, opt_level, model, optimizer, **{"verbosity": 0, **options})

    def masters(self):
        return list(amp.master_params(self.optimizer))

    def grads(self):
        return [param.grad for param in self.masters()]


def backward(loss, optimizers, **options):
    scenarios.backward(amp, loss, optimizers, **options)


def true_grads(*batches):
    """What plain float32 PyTorch accumulates for `linear()` over these batches."""
    with amp.disable_casts():
        model = linear()
        for index in batches:
            score(model(batch(index)), index).backward()
    return [param.grad for param in model.parameters()]


def mlp():
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2))


def sgd(model, **options):
    return SGD(model.parameters(), **{"lr": LR, **options})


def snapshot(tensors):
    return [tensor.detach().clone() for tensor in tensors]


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def assert_equal(actual, expected):
    """Bit for bit, over two sequences of tensors."""
    torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)
