"""Bugs of apex's last amp, numbered as in docs/differences.md. The shim has none of them."""

import copy
import pickle
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

import amp_shim as amp
from tests.shim.training import (
    BIG,
    LR,
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    grid,
    linear,
    scale,
    score,
    sgd,
    snapshot,
    true_grads,
)

pytestmark = pytest.mark.usefixtures("device")
o1_and_o2 = pytest.mark.parametrize("level", ["O1", "O2"])

Point = namedtuple("Point", "x y")


def test_01_evaluation_sees_loaded_weights():
    run, other = Run("O1"), linear(salt=3)
    with torch.no_grad():
        run.model(batch(0))
        run.model.load_state_dict(other.state_dict())
        assert_equal([run.model(batch(0))], [other(batch(0))])


def test_01_a_pass_between_backward_and_step_leaves_nothing_stale():
    run = Run("O1")
    run.backward()
    with torch.no_grad():
        run.model(batch(0))
    run.optimizer.step()
    assert_equal([run.model(batch(0))], [copy.deepcopy(run.model)(batch(0))])


def test_02_masters_exist_at_once_and_are_not_rounded():
    model = nn.Linear(3, 2)
    original = snapshot(model.parameters())
    assert_equal(Run("O2", model).masters(), original)


@pytest.mark.parametrize("load_first", [True, False])
def test_02_resumed_optimizer_state_keeps_tiny_values(load_first):
    model = linear()
    optimizer = torch.optim.Adam(model.parameters())
    (score(model(batch(0))) * 1e-3).backward()
    optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    Run("O2", model, optimizer)
    if not load_first:
        optimizer.load_state_dict(saved)
    tiny = optimizer.state_dict()["state"][0]["exp_avg_sq"]
    assert 0 < tiny.max() < 1e-9
    assert_equal([tiny], [saved["state"][0]["exp_avg_sq"]])


def test_03_loading_weights_survives_the_next_step():
    run = Run("O2")
    run.train(OK)
    run.model.load_state_dict(linear().state_dict())
    run.batches = 0
    assert run.train(OK)[0]["weights"] == Run("O2").train(OK)[0]["weights"]


@pytest.mark.parametrize(
    "clear",
    [
        lambda model: model.zero_grad(),
        lambda model: nn.Sequential(model).zero_grad(set_to_none=False),
        lambda model: [setattr(param, "grad", None) for param in model.parameters()],
    ],
    ids=["zero_grad", "in place through a wrapper", "by hand"],
)
def test_03_clearing_the_models_gradients_discards_a_pass(clear):
    run = Run("O2")
    run.backward()
    clear(run.model)
    run.backward()
    assert_equal(run.grads(), true_grads(1))
    clear(run.model)
    assert not run.step()["applied"]


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
def test_04_ordinary_pass_then_delayed_one(level):
    run = Run(level, loss_scale=128.0)
    for delay in (False, True, False):
        run.backward(delay_unscale=delay)
    assert_equal([grad.float() for grad in run.grads()], true_grads(0, 1, 2))


def test_05_delayed_first_pass_keeps_batchnorm_gradients():
    def grads(delay):
        run = Run("O2", nn.Sequential(linear(), nn.BatchNorm1d(2)), loss_scale=128.0)
        run.backward(delay_unscale=delay)
        run.backward()
        return run.grads()[-2:]

    assert_equal(grads(delay=True), grads(delay=False))


@o1_and_o2
def test_06_tuple_of_optimizers_accumulates(level):
    model = linear()
    optimizers = [torch.optim.SGD([param], lr=LR) for param in model.parameters()]
    amp.initialize(model, optimizers, opt_level=level)
    for index in (0, 1):
        backward(score(model(batch(index)), index), tuple(optimizers))
    assert_equal([next(amp.master_params(o)).grad for o in optimizers], true_grads(0, 1))


@o1_and_o2
def test_06_shared_parameter_is_unscaled_once_and_updated_twice(level):
    model = linear()
    optimizers = [sgd(model), sgd(model)]
    amp.initialize(model, optimizers, opt_level=level)
    for index in (0, 1):
        backward(score(model(batch(index)), index), optimizers)
    for optimizer in optimizers:
        optimizer.step()
    expected = [
        p - 2 * LR * g for p, g in zip(linear().parameters(), true_grads(0, 1), strict=True)
    ]
    assert_equal([param.float() for param in model.parameters()], expected)


def test_07_overflow_in_a_closure_skips_that_step_only():
    run, dtypes = Run("O1"), []

    def step(gain):
        def closure():
            run.optimizer.zero_grad()
            dtypes.append(run.model(batch(0)).dtype)
            run.backward(gain)

        run.optimizer.step(closure)
        return snapshot(run.model.parameters())

    assert_equal(step(BIG), linear().parameters())
    assert scale() == 2.0**15
    assert not torch.equal(step(OK)[0], linear().weight)
    assert dtypes == [torch.float16, torch.float16]


def test_08_disable_casts_nests_and_survives_an_exception():
    run = Run("O1")
    with amp.disable_casts():
        with amp.disable_casts():
            pass
        assert run.model(batch(0)).dtype == torch.float32
    with pytest.raises(KeyError), amp.disable_casts():
        raise KeyError
    assert run.model(batch(0)).dtype == torch.float16


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O3"])
def test_09_deep_copy_runs_its_own_weights(level):
    run = Run(level, cast_model_outputs=torch.float32)
    before = run.model(batch(0))
    average = copy.deepcopy(run.model)
    run.train(OK)
    assert_equal([average(batch(0))], [before])
    assert not torch.equal(run.model(batch(0)), before)


def test_09_ordered_dict_keeps_its_type():
    result = amp.initialize(nn.Identity(), opt_level="O2")(OrderedDict(x=grid(2)))
    assert type(result) is OrderedDict


def test_10_scale_grows_after_loading_a_count_above_the_window():
    run = Run("O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 128.0, "unskipped": 5000}})
    run.train(OK)
    assert scale() == 256.0


def test_10_batchnorm_without_affine_stays_float32():
    run = Run("O2", nn.Sequential(linear(), nn.BatchNorm1d(2, affine=False)))
    run.train(OK)
    assert run.model[1].running_var.dtype == torch.float32


def test_11_one_weight_in_two_ops():
    run = Run("O1")
    backward(run.loss() + run.loss(), run.optimizer)
    assert_equal(run.grads(), true_grads(0, 1))


@pytest.mark.parametrize("layer", [nn.RNN, nn.LSTM, nn.GRU])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_12_recurrent_layers(layer, dtype):
    model, inputs = layer(3, 2), grid(4, 2, 3)
    exact = model(inputs)[0]
    run = Run("O1", model, loss_scale=128.0)
    output = model(inputs.to(dtype))[0]
    assert not torch.equal(output.float(), exact)
    torch.testing.assert_close(output.float(), exact, rtol=0, atol=5e-3)
    assert run.train_on(score(output))["applied"]


def test_13_zero_grad_takes_set_to_none():
    run = Run("O2")
    run.backward()
    run.optimizer.zero_grad(set_to_none=False)
    assert not run.model.weight.grad.any()
    run.optimizer.zero_grad(set_to_none=True)
    assert run.model.weight.grad is None
    assert run.grads() == [None, None]


def test_13_step_before_any_backward():
    assert not Run("O2").step()["applied"]


@o1_and_o2
def test_13_sparse_gradients_accumulate_and_overflow(level):
    run = Run(level, nn.Embedding(4, 2, sparse=True), max_loss_scale=64.0)
    ids = torch.tensor([0, 2, 2])
    for _ in range(2):
        backward(run.model(ids).float().sum(), run.optimizer)
    [grad] = run.grads()
    assert grad.is_sparse
    assert grad.to_dense()[:, 0].tolist() == [2, 0, 4, 0]
    backward(run.model(ids).float().sum() * float("inf"), run.optimizer)
    assert not run.step()["applied"]


def test_14_disable_casts_outside_o1():
    run = Run("O2")
    with amp.disable_casts():
        assert run.model(batch(0)).dtype == torch.float32


def test_14_checkpoints_while_disabled():
    Run("O1", enabled=False)
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 128.0, "unskipped": 0}})
    assert amp.state_dict() == {}


def test_15_namedtuples():
    result = amp.initialize(nn.Identity(), opt_level="O2")(Point(grid(2).double(), 3))
    assert (type(result), result.x.dtype, result.y) == (Point, torch.float32, 3)


def test_15_pickling():
    model = Run("O2").model
    restored = pickle.loads(pickle.dumps(model))
    expected = model(batch(0))
    nn.init.zeros_(model.weight)
    assert_equal([restored(batch(0))], [expected])
    assert restored.state_dict()["weight"].dtype == torch.float32


def test_15_extra_state():
    class Versioned(nn.Linear):
        def get_extra_state(self):
            return {"version": 2}

    assert Run("O2", Versioned(3, 2)).model.state_dict()["_extra_state"] == {"version": 2}
