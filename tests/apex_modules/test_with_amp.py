from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import amp_shim as amp
from amp_shim import optimizers
from amp_shim.fp16_utils import FP16_Optimizer
from amp_shim.normalization import FusedLayerNorm, FusedRMSNorm
from amp_shim.parallel.LARC import LARC


@pytest.fixture(autouse=True)
def _reset():
    yield
    amp.reset()


def larc(params):
    return LARC(torch.optim.SGD(params, lr=0.1, weight_decay=0.01))


def train(make, opt_level, device):
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), FusedLayerNorm(8), nn.Linear(8, 8), FusedRMSNorm(8), nn.Linear(8, 1)]
    model = nn.Sequential(*layers).to(device)
    optimizer = make(model.parameters())
    amp.initialize(model, optimizer, opt_level=opt_level, max_loss_scale=128, verbosity=0)
    x, losses = torch.randn(16, 4, device=device), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = (model(x).float() - 1).square().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        losses.append(loss.item())
    amp.reset()
    return losses


@pytest.mark.parametrize("opt_level", ["O1", "O2"])
@pytest.mark.parametrize(
    "make",
    [
        larc,
        *(
            partial(getattr(optimizers, name), lr=0.01)
            for name in optimizers.__all__
            if "Fused" in name
        ),
    ],
)
def test_trains_as_in_float32(make, opt_level, device):
    expected = train(make, "O0", device)
    assert expected[-1] < 0.98 * expected[0]
    assert_close(train(make, opt_level, device), expected, rtol=0.01, atol=0)


def test_initialize_refuses_an_fp16_optimizer():
    model = nn.Linear(1, 1)
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=1), verbose=False)
    with pytest.raises(RuntimeError, match="FP16_Optimizer"):
        amp.initialize(model, optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ["Adagrad", "Adam", "LAMB", "NovoGrad", "SGD"])
def test_a_retained_graph_survives_a_fused_step_and_sees_the_new_weight(name, dtype, device):
    x = torch.ones(2, dtype=dtype, device=device, requires_grad=True)
    weight = nn.Parameter(torch.ones_like(x))
    score = (x * weight).sum()
    score.backward(retain_graph=True)
    getattr(optimizers, f"Fused{name}")([weight], lr=0.1).step()
    assert weight.lt(1).all()
    assert torch.equal(torch.autograd.grad(score, x)[0], weight)
