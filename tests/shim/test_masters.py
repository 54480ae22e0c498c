"""O2: what a script does to the model or to ``param_groups`` after ``initialize``."""

import copy
import io
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_shim as amp
from tests.shim.training import (
    BIG,
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    linear,
    mlp,
    score,
    sgd,
    snapshot,
)

pytestmark = pytest.mark.usefixtures("device")
before_and_during_training = pytest.mark.parametrize("steps", [0, 2])


def adam_run(steps=0, **options):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)
    run = Run("O2", model, optimizer, max_loss_scale=1024)
    run.train(*[OK] * steps)
    return run


@before_and_during_training
@pytest.mark.parametrize("through", ["model", "param_groups"])
def test_freezing_and_unfreezing(steps, through):
    run = adam_run(steps)

    def set_trainable(value):
        params = run.optimizer.param_groups[0]["params"]
        (run.model[0].weight if through == "model" else params[0]).requires_grad = value

    set_trainable(False)
    before = snapshot(run.model.parameters())
    run.train(OK, OK)
    assert list(map(torch.equal, before, run.model.parameters())) == [True, False, False, False]
    set_trainable(True)
    run.train(OK, OK)
    assert not run.model[0].weight.equal(before[0])


@before_and_during_training
@pytest.mark.parametrize("through", ["model", "param_groups", "load", "load with assign"])
def test_a_write_is_kept(steps, through):
    run = Run("O2", loss_scale=8.0)
    run.train(*[OK] * steps)
    run.optimizer.param_groups[0]["lr"] = 0
    if through == "model":
        run.model.bias.data.fill_(5)
    elif through == "param_groups":
        run.optimizer.param_groups[0]["params"][1].data.fill_(5)
    else:
        state = {"bias": torch.full((2,), 5.0)}
        run.model.load_state_dict(state, strict=False, assign="assign" in through)
    run.train(OK)
    assert run.model.bias.tolist() == run.masters()[1].tolist() == [5, 5]
    run.optimizer.param_groups[0]["lr"] = 4
    run.train(OK)
    assert run.model.bias.tolist() != [5, 5]


@before_and_during_training
def test_loaded_weights_reach_the_masters_unrounded(steps):
    run, source = adam_run(steps), mlp()
    run.model.load_state_dict(source.state_dict())
    assert_equal(run.masters(), source.parameters())


def test_noise_that_is_taken_off_again_leaves_the_masters_alone():
    def masters(size):
        torch.manual_seed(0)
        model = nn.Linear(3, 2)
        run = Run("O2", model, sgd(model, lr=1e-5), loss_scale=8.0)
        for _ in range(20):
            run.optimizer.zero_grad()
            noise = size * torch.randn_like(model.weight)
            model.weight.data.add_(noise)
            run.backward()
            model.weight.data.sub_(noise)
            run.optimizer.step()
        return run.masters()

    assert_equal(masters(0.5), masters(0))


@before_and_during_training
def test_a_change_of_memory_format(steps):
    def trained(**options):
        torch.manual_seed(0)
        model = nn.Conv2d(3, 2, 2)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, **options)
        run = Run("O2", model, optimizer, loss_scale=8.0)
        for step in range(4):
            if step == steps:
                model.to(memory_format=torch.channels_last)
            run.train_on(model(torch.randn(1, 3, 2, 2)).sum())
        return list(model.parameters())

    torch.testing.assert_close(trained(fused=True), trained(foreach=False))


def test_masters_and_their_state_follow_the_model_to_another_device(monkeypatch):
    run = adam_run(steps=1)
    # Keeps the identity of the parameters, as a move between real devices does.
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    run.model.to("meta")
    run.optimizer.zero_grad()
    master = run.optimizer.param_groups[0]["params"][0]
    assert master.is_meta
    assert run.optimizer.state[master]["exp_avg"].is_meta


def test_a_step_leaves_a_retained_graph_usable():
    models = [linear(outputs=3), linear()]
    optimizers = [sgd(model, lr=0.1) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", loss_scale=8.0, verbosity=0)
    loss = score(models[1](models[0](batch(0))))
    for model, optimizer in zip(models[::-1], optimizers[::-1], strict=True):
        before = model.weight.detach().clone()
        optimizer.zero_grad()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward(retain_graph=True)
        optimizer.step()
        assert not model.weight.equal(before)


@before_and_during_training
def test_a_step_after_a_plain_backward_pass_raises(steps):
    run = adam_run(steps)
    run.loss().backward()
    with pytest.raises(RuntimeError, match="would train nothing"):
        run.optimizer.step()


def generator_and_critic():
    models = [linear(outputs=3), linear()]
    optimizers = [sgd(model, lr=0.1) for model in models]
    amp.initialize(models, optimizers, opt_level="O2", loss_scale=8.0, verbosity=0)
    return *models, optimizers


# The checkpointing of torch 2.4 warns about its own code.
@pytest.mark.filterwarnings("error", "ignore:`torch.cpu.amp.autocast:FutureWarning")
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("critic_trains", [False, True])
def test_a_pass_may_reach_another_optimizers_weights(checkpointed, critic_trains):
    generator, critic, optimizers = generator_and_critic()
    before = critic.weight.detach().clone()
    for _ in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        if critic_trains:
            backward(score(critic(batch(0))), optimizers[1])
        fake = generator(batch(1))
        judged = checkpoint(critic, fake, use_reentrant=True) if checkpointed else critic(fake)
        backward(score(judged), optimizers[0])
        for optimizer in optimizers:
            optimizer.step()
    assert critic.weight.equal(before) is not critic_trains


def test_a_plain_backward_pass_is_not_hidden_by_another_optimizers_pass():
    generator, critic, optimizers = generator_and_critic()
    score(critic(batch(0))).backward()
    backward(score(generator(batch(1))), optimizers[0])
    with pytest.raises(RuntimeError, match="would train nothing"):
        optimizers[1].step()


def test_clipping_the_models_parameters_is_void_as_in_apex_and_warns_once():
    expected = Run("O2", loss_scale=8.0).train(OK, OK)[-1]["weights"]
    run = Run("O2", loss_scale=8.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            run.optimizer.zero_grad()
            run.backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 1e-3)
            weights = run.step()["weights"]
    [warning] = caught
    assert "Clip amp.master_params(optimizer)" in str(warning.message)
    assert weights == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("owner", ["model", "optimizer"])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_ordinary_loops_get_no_warning(owner, set_to_none):
    run = adam_run()
    for gain in (OK, BIG, OK):
        getattr(run, owner).zero_grad(set_to_none)
        run.backward(gain)
        run.backward()
        nn.utils.clip_grad_norm_(run.masters(), 1.0)
        assert run.step()["applied"] is (gain is OK)


def through_a_file(value, weights_only=True):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["model", "optimizer", "initialize"])), ids=", ".join
)
def test_a_resumed_run_equals_an_unbroken_one(order):
    first = adam_run()
    first.train(OK, BIG, OK)
    saved = through_a_file([each.state_dict() for each in (first.model, first.optimizer, amp)])
    expected = first.train(OK, OK)

    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    for action in order:
        if action == "initialize":
            second = Run("O2", model, optimizer)
        elif action == "model":
            model.load_state_dict(saved[0])
        else:
            optimizer.load_state_dict(saved[1])
    amp.load_state_dict(saved[2])
    second.batches = 3
    assert second.train(OK, OK) == expected


def test_a_model_and_optimizer_saved_whole_go_on_exactly():
    first = adam_run(steps=2)
    (model, optimizer), scalers = (
        through_a_file([first.model, first.optimizer], False),
        amp.state_dict(),
    )
    expected = first.train(OK, OK)
    second = Run("O2", model.float(), optimizer)
    amp.load_state_dict(scalers)
    second.batches = 2
    assert second.train(OK, OK) == expected


def test_saved_masters_do_not_override_other_weights():
    state = copy.deepcopy(adam_run(steps=2).optimizer.state_dict())
    run = adam_run()
    weights = snapshot(run.model.parameters())
    run.optimizer.load_state_dict(state)
    assert_equal([master.half() for master in run.masters()], weights)


def test_an_o2_checkpoint_loads_into_a_plain_optimizer():
    run, model = adam_run(steps=2), mlp()
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(through_a_file(run.optimizer.state_dict()))
    moments = [[s["exp_avg"] for s in each.state.values()] for each in (optimizer, run.optimizer)]
    assert_equal(*moments)


def test_a_group_added_later_trains():
    model = mlp()
    run = Run("O2", model, sgd(model[2], lr=0.1), loss_scale=8.0)
    run.train(OK)
    model.zero_grad()
    run.optimizer.add_param_group({"params": model[0].parameters()})
    before = model[0].weight.detach().clone()
    backward(run.loss(), run.optimizer)
    run.optimizer.step()
    assert not model[0].weight.equal(before)


def write_in_a_loop(optimizer):
    for param in amp.master_params(optimizer):
        param.data.fill_(2)


def write_to_a_list(optimizer):
    for param in list(amp.master_params(optimizer)):
        nn.init.constant_(param, 2)


@pytest.mark.parametrize("write", [write_in_a_loop, write_to_a_list])
def test_a_write_to_the_masters_before_training_reaches_the_first_forward_pass(write):
    run = Run("O2", nn.Sequential(nn.Linear(1, 1)))
    write(run.optimizer)
    assert run.model[0](torch.ones(1).half()).item() == 4
    assert not nn.modules.module._global_forward_pre_hooks


def test_a_loop_over_the_masters_before_training_reaches_a_checkpoint():
    run = Run("O2", nn.Linear(1, 1))
    write_in_a_loop(run.optimizer)
    assert [value.item() for value in run.model.state_dict().values()] == [2, 2]


def test_early_writes_to_a_master_and_to_another_weight_are_both_kept():
    run = Run("O2", nn.Linear(1, 1))
    weight, _ = run.masters()
    weight.data.fill_(2)
    run.model.bias.data.fill_(5)
    assert run.model(torch.ones(1)).item() == 7
