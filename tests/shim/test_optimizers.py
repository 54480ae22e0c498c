"""Master weights, wrappers, schedulers and closures."""

import copy
import pickle

import pytest
import torch
from torch import nn

import amp_shim as amp
from tests.shim.training import (
    BIG,
    NAN,
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    linear,
    mlp,
    scale,
    score,
    sgd,
    snapshot,
    true_grads,
)

pytestmark = pytest.mark.usefixtures("device")
o1_and_o2 = pytest.mark.parametrize("level", ["O1", "O2"])


def frozen_run():
    """Its steps change nothing, and its masters have digits that float16 cannot hold."""
    model = nn.Linear(3, 2)
    run = Run("O2", model, sgd(model, lr=0.0))
    run.train(OK)
    return run


def test_weights_written_before_training_reach_the_masters():
    run = Run("O2")
    run.model.weight.data.neg_()
    assert_equal(run.masters()[:1], [-linear().weight])


def test_weights_written_through_data_during_training_are_kept():
    run = frozen_run()
    bias = run.masters()[1].detach().clone()
    run.backward()
    run.model.weight.data.clamp_(-0.125, 0.125)
    run.optimizer.step()
    assert run.model.weight.abs().max() == 0.125
    assert_equal(run.masters()[1:], [bias])


def test_weights_swapped_out_and_back_leave_the_masters_precise():
    run = frozen_run()
    masters, saved = snapshot(run.masters()), run.model.state_dict()
    run.model.load_state_dict(linear().state_dict())
    run.model.load_state_dict(saved)
    run.train(OK)
    assert_equal(run.masters(), masters)


def test_masters_written_by_the_script_are_kept():
    """Weight decay done by hand, beside an unrelated write to the model."""
    run = frozen_run()
    expected = run.masters()[0].detach() * 0.5
    run.backward()
    run.optimizer.param_groups[0]["params"][0].data.mul_(0.5)
    nn.init.ones_(run.model.bias)
    run.optimizer.step()
    assert_equal(run.masters(), [expected, torch.ones(2)])
    assert_equal([run.model.weight], [expected.half()])


def test_weight_missed_by_a_later_pass_keeps_its_gradient():
    run = Run("O2", loss_scale=128.0)
    run.backward()
    for _ in range(2):
        backward(run.model.bias.float().sum(), run.optimizer)
    assert_equal(run.grads()[:1], true_grads(0)[:1])


def test_weight_unfrozen_later_gets_a_master():
    model = linear()
    model.weight.requires_grad_(False)
    run = Run("O2", model)
    run.train(OK)
    model.weight.requires_grad_(True)
    run.optimizer.zero_grad()
    run.backward()
    assert_equal(run.grads(), true_grads(1))


def test_adding_a_parameter_twice_is_refused():
    run = Run("O2")
    with pytest.raises(ValueError, match="more than one parameter group"):
        run.optimizer.add_param_group({"params": [run.model.bias]})
    assert len(run.optimizer.param_groups) == 1


def test_existing_state_is_cast_without_masters():
    model = linear()
    optimizer = torch.optim.Adagrad(model.parameters())
    Run("O3", model, optimizer)
    assert optimizer.state[model.weight]["sum"].dtype == torch.float16


class Wrapper:
    """Not an Optimizer, like LARC."""

    def __init__(self, optimizer):
        self.optim = optimizer
        self.steps = 0

    def zero_grad(self):
        self.optim.zero_grad()

    def step(self):
        self.steps += 1
        self.optim.step()


@o1_and_o2
def test_wrapper_passed_to_initialize(level):
    model = linear()
    run = Run(level, model, Wrapper(sgd(model)))
    assert run.train(OK, BIG, OK) == Run(level).train(OK, BIG, OK)
    assert run.optimizer.steps == 2


@o1_and_o2
def test_wrapper_made_after_initialize(level):
    run = Run(level)
    run.optimizer = Wrapper(run.optimizer)
    assert run.train(OK, BIG, OK) == Run(level).train(OK, BIG, OK)


def test_wrapper_that_would_bypass_the_masters_is_refused():
    model = linear()
    sharded = sgd(model)
    sharded.optim = sgd(model)
    with pytest.raises(RuntimeError, match="cannot use master weights"):
        amp.initialize(model, sharded, opt_level="O2")


@o1_and_o2
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_scheduler_does_not_warn_when_the_first_step_is_skipped(level, scheduler_first):
    model = linear()
    optimizer = sgd(model, lr=1.0)
    if scheduler_first:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run = Run(level, model, optimizer)
    if not scheduler_first:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert not run.train(BIG)[0]["applied"]
    scheduler.step()
    assert scheduler.get_last_lr() == [0.5]


@o1_and_o2
def test_fused_optimizer_whose_first_step_is_skipped(level):
    def weights(**options):
        model = linear()
        return Run(level, model, sgd(model, momentum=0.5, **options)).train(BIG, OK, OK)

    assert weights(fused=True) == weights()


@o1_and_o2
def test_optimizer_keeps_its_type_and_can_be_copied(level):
    run = Run(level)
    run.train(OK)
    for twin in (copy.deepcopy(run.optimizer), pickle.loads(pickle.dumps(run.optimizer))):
        assert type(twin) is type(run.optimizer) is torch.optim.SGD
        assert_equal(amp.master_params(twin), run.model.parameters())


def closure_for(run, gains):
    inputs, targets = torch.randn(8, 3), torch.randn(8, 2)

    def closure():
        run.optimizer.zero_grad()
        loss = nn.functional.mse_loss(run.model(inputs), targets)
        backward(loss * next(gains, OK), run.optimizer)
        return loss

    return closure


def test_lbfgs_repeats_an_evaluation_that_overflows_midway():
    def train(*gains):
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
        run = Run("O0", model, optimizer, loss_scale="dynamic")
        optimizer.step(closure_for(run, iter(gains)))
        return model.parameters(), scale()

    (expected, _), (actual, final_scale) = train(), train(OK, OK, NAN)
    assert_equal(actual, expected)
    assert final_scale == 2.0**15


def test_closure_that_no_scale_can_save_ends_the_step():
    model = linear()
    run = Run("O1", model, torch.optim.LBFGS(model.parameters()), max_loss_scale=128.0)
    run.optimizer.step(closure_for(run, iter([OK] + [NAN] * 100)))
    assert scale() == 2.0**-24
    assert model.weight.isfinite().all()


def test_skipped_step_refuses_a_closure_and_stays_skipped():
    run = Run("O1")
    run.backward(BIG)
    with pytest.raises(RuntimeError, match="step with a closure"):
        run.optimizer.step(lambda: score(run.model(batch(0))))
    assert not run.step()["applied"]
