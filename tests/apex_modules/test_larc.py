import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from amp_shim.parallel.LARC import LARC


def larc(weight, grad, lr=0.1, **options):
    param = nn.Parameter(torch.tensor(weight))
    param.grad = torch.tensor(grad)
    return param, LARC(torch.optim.SGD([param], lr=lr, weight_decay=0.5), **options)


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        # |p| = 5 and |g| = 10, so the local rate is trust * 5 / (10 + 0.5 * 5).
        ({}, 0.008),
        ({"trust_coefficient": 1.0}, 0.1),
        ({"trust_coefficient": 1.0, "clip": False}, 0.04),
        ({"lr": 0.0}, 0.0),
    ],
)
def test_update_rule(options, rate):
    param, optimizer = larc([3.0, 4.0], [10.0, 0.0], **options)
    optimizer.step()
    assert_close(param.data, torch.tensor([3.0, 4.0]) - rate * torch.tensor([11.5, 2.0]))
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize(
    ("weight", "grad", "expected"), [([0.0], [2.0], [-0.2]), ([2.0], [0.0], [2.0])]
)
def test_zero_norm_takes_a_plain_step_without_decay(weight, grad, expected):
    param, optimizer = larc(weight, grad)
    optimizer.step()
    assert_close(param.data, torch.tensor(expected))


def test_decay_survives_a_failed_step():
    _, optimizer = larc([1.0], [1.0])
    optimizer.optim.register_step_pre_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        optimizer.step()
    assert optimizer.param_groups[0]["weight_decay"] == 0.5


def test_delegates_to_the_inner_optimizer():
    param, optimizer = larc([1.0], [1.0])
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))], "lr": 0.7})
    saved = optimizer.state_dict()
    optimizer.param_groups[1]["lr"] = 0
    optimizer.load_state_dict(saved)
    optimizer.zero_grad()
    assert param.grad is None
    assert optimizer.state is optimizer.optim.state
    assert copy.deepcopy(optimizer).optim.param_groups[1]["lr"] == 0.7
