"""Gradients that share memory, and threads that share a loss scaler."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import amp_shim as amp
from tests.shim.training import Run, assert_equal, backward, batch, linear, score, sgd

pytestmark = pytest.mark.usefixtures("device")
levels = pytest.mark.parametrize("level", ["O1", "O2"])


@levels
@pytest.mark.parametrize("passes", [1, 2])
def test_sparse_embeddings_whose_outputs_are_added(level, passes):
    model = nn.ModuleList(nn.Embedding(3, 1, sparse=True) for _ in range(2))
    run, index = Run(level, model, loss_scale=128.0), torch.tensor([0, 1])
    for _ in range(passes):
        backward(((model[0](index) + model[1](index)) * torch.ones(2, 1)).sum(), run.optimizer)
    assert [grad.to_dense().flatten().tolist() for grad in run.grads()] == [[passes, passes, 0]] * 2


@levels
def test_dense_gradients_that_the_script_ties(level):
    model = nn.ParameterList(torch.ones(2) for _ in range(2))
    run = Run(level, model, loss_scale=128.0)
    with amp.scale_loss(model[0].sum(), run.optimizer) as scaled:
        model[0].grad = model[1].grad = torch.autograd.grad(scaled, model[0])[0].clone()
    assert_equal(run.grads(), [torch.ones(2)] * 2)


class Touched(TorchFunctionMode):
    """The ids of the arguments of every torch function, and of every attribute's owner."""

    def __init__(self):
        super().__init__()
        self.ids = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return function(*args, **kwargs or {})


@levels
@pytest.mark.parametrize("delay_unscale", [False, True])
def test_training_a_model_never_touches_another(level, delay_unscale):
    """Another thread may be training it, and reading a `.grad` as it is replaced can crash."""
    models = [linear(), linear()]
    optimizers = [sgd(model) for model in models]
    amp.initialize(models, optimizers, opt_level=level, loss_scale=8.0, verbosity=0)
    backward(score(models[1](batch(0))), optimizers[1])
    others = [*models[1].parameters(), *amp.master_params(optimizers[1])]
    with Touched() as touched:
        optimizers[0].zero_grad()
        backward(score(models[0](batch(0))), optimizers[0], delay_unscale=delay_unscale)
        optimizers[0].step()
    assert id(models[0].weight) in touched.ids
    assert touched.ids.isdisjoint(map(id, others))


@levels
def test_threads_with_their_own_models(level, device):
    def train(model, optimizer):
        with torch.device(device):
            for step in range(60):
                optimizer.zero_grad()
                backward(score(model(batch(step))) / 64, optimizer)
                optimizer.step()
        return model.weight

    models = [linear() for _ in range(3)]
    optimizers = [sgd(model) for model in models]
    amp.initialize(models, optimizers, opt_level=level, verbosity=0)
    amp._amp_state.loss_scalers[0]._loss_scale = 16.0
    amp._amp_state.loss_scalers[0]._scale_seq_len = 15  # So that the scale moves under a thread.
    alone = train(models[2], optimizers[2])
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert_equal(pool.map(train, models[:2], optimizers[:2]), [alone] * 2)
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_finite_gradients_add_up_while_a_skip_is_pending(level):
    """A script that does not clear them after the skipped step trains on them, as under apex."""
    model = nn.ParameterList([torch.ones(2)])
    run = Run(level, model, max_loss_scale=128.0)
    backward(model[0].sum() * float("inf"), run.optimizer)
    run.optimizer.zero_grad()
    for _ in range(3):
        backward(model[0].sum(), run.optimizer)
    assert_equal(run.grads(), [torch.full((2,), 3.0)])
