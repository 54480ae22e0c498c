"""A release of torch that lacks an op or a private name."""

import importlib
import re

import pytest
import torch
from torch import nn

import amp_shim as amp
from amp_shim import _torch
from amp_shim._autocast import table
from tests.shim.training import OK, Run


@pytest.fixture
def without(monkeypatch):
    def remove(owner, name):
        monkeypatch.delattr(owner, name)
        importlib.reload(_torch)

    yield remove
    monkeypatch.undo()
    importlib.reload(_torch)


def test_every_private_name_is_in_this_release():
    assert [name for name, value in vars(_torch).items() if type(value) is _torch._Gone] == []


def test_o1_trains_without_an_op_of_the_table(monkeypatch):
    expected = Run("O1").train(OK)
    amp.reset()
    monkeypatch.setitem(table.OPS, "dropped_op", table.Cast.FLOAT)
    assert Run("O1").train(OK) == expected


def test_a_missing_name_stops_only_the_level_that_needs_it(without):
    without(torch, "_foreach_copy_")
    Run("O1").train(OK)
    amp.reset()
    with pytest.raises(RuntimeError, match=r"needs torch\._foreach_copy_, .* PyTorch 2\.4 to"):
        Run("O2", max_loss_scale=8.0).train(OK)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_dispatch_has_kernel"),
        (torch.autograd.graph, "_engine_run_backward"),
        (torch.autograd.function, "BackwardCFunction"),
    ],
)
def test_the_error_names_what_is_missing(without, owner, name):
    without(owner, name)
    with pytest.raises(RuntimeError, match=re.escape(f"{name}, which PyTorch {torch.__version__}")):
        amp.initialize(nn.Linear(1, 1), verbosity=0)
