"""Code that adds an overflowed gradient to the weights ends training, and must hear of it."""

import math
import warnings

import pytest
import torch
from torch import nn

import amp_shim as amp
from tests.shim.training import INF, OK, Run, backward, batch, linear, score


class Sharp(torch.optim.Optimizer):
    """Sharpness-aware training, whose two halves take the place of `step`."""

    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(self.param_groups, 0.01)
        self.param_groups = self.inner.param_groups


@torch.no_grad()
def climb(params, guarded):
    norm = torch.stack([param.grad.norm() for param in params]).norm()
    moves = [0 if guarded and not norm.isfinite() else p.grad * 0.01 / norm for p in params]
    for param, move in zip(params, moves, strict=True):
        param.add_(move)
    return moves


def train(level, own_step, guarded):
    """The warnings of four steps, of which the third overflows in its first pass."""
    model = linear()
    optimizer = Sharp(model.parameters()) if own_step else torch.optim.SGD(model.parameters(), 0.01)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8.0, verbosity=0)
    found = []
    for factor in (1, 1, math.inf, 1):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            backward(score(model(batch(0))) * factor, optimizer)
            params = list(amp.master_params(optimizer))
            moves = climb(params, guarded)
            optimizer.zero_grad()
            backward(score(model(batch(0))), optimizer)
            for param, move in zip(params, moves, strict=True):
                param.data.sub_(move)
            (optimizer.inner if own_step else optimizer).step()
            optimizer.zero_grad()
        found.append([str(each.message) for each in caught])
    return found


cases = pytest.mark.parametrize(("level", "own_step"), [("O1", False), ("O2", False), ("O1", True)])


@cases
def test_one_warning_at_the_step_that_ruins_them(level, own_step):
    first, second, [warning], fourth = train(level, own_step, guarded=False)
    assert first == second == fourth == []
    assert "the weights are not finite since step 3, first 'weight'" in warning
    assert "isfinite" in warning


@cases
def test_the_guard_that_it_names_is_enough(level, own_step):
    assert train(level, own_step, guarded=True) == [[]] * 4


@pytest.mark.filterwarnings("error")
def test_a_weight_of_minus_infinity_is_no_fault():
    model = linear()
    model.forbidden = nn.Parameter(torch.tensor([-math.inf]))
    run = Run("O1", model)
    run.train(INF, OK)
    assert run.optimizer._amp_stash.steps == 2
