"""Saving and resuming, and the private names of apex's that scripts use for it."""

import copy

import pytest
import torch

import amp_shim as amp
from amp_shim.amp import _amp_state
from tests.shim.training import BIG, OK, Run, assert_equal, mlp, scale

pytestmark = pytest.mark.usefixtures("device")


def adam_run(level):
    model = mlp()
    return Run(level, model, torch.optim.Adam(model.parameters(), lr=0.01))


def save(run):
    parts = {"model": run.model, "optimizer": run.optimizer, "amp": amp}
    return copy.deepcopy({name: part.state_dict() for name, part in parts.items()})


def test_o1_resumes_exactly():
    first = adam_run("O1")
    first.train(OK, BIG, OK)
    saved, expected = save(first), first.train(OK, OK)

    second = adam_run("O1")
    second.model.load_state_dict(saved["model"])
    second.optimizer.load_state_dict(saved["optimizer"])
    amp.load_state_dict(saved["amp"])
    second.batches = 3
    assert second.train(OK, OK) == expected


def test_bert_recipe_resumes_o2_exactly():
    first = adam_run("O2")
    first.train(OK, BIG, OK)
    saved, masters = save(first), copy.deepcopy(first.masters())
    expected = first.train(OK, OK)

    second = adam_run("O2")
    second.model.load_state_dict(saved["model"])
    second.optimizer._lazy_init_maybe_master_weights()
    second.optimizer._amp_stash.lazy_init_called = True
    second.optimizer.load_state_dict(saved["optimizer"])
    for param, value in zip(amp.master_params(second.optimizer), masters, strict=True):
        param.data.copy_(value.data)
    amp.load_state_dict(saved["amp"])
    second.batches = 3
    assert second.train(OK, OK) == expected


def test_loading_a_grad_scaler(device):
    native = torch.amp.GradScaler(device, init_scale=512.0)
    Run("O1", num_losses=2)
    amp.load_state_dict({**native.state_dict(), "_growth_tracker": 7})
    assert list(amp.state_dict().values()) == [{"loss_scale": 512.0, "unskipped": 7}] * 2


def test_entries_load_by_position_and_a_mismatch_is_printed(capsys):
    Run("O1", loss_scale=128.0)
    amp.load_state_dict({f"loss_scaler{i}": {"loss_scale": i, "unskipped": 3000} for i in (8, 4)})
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 8.0, "unskipped": 3000}}
    assert "contains 2 entries, while 1 loss_scalers are used" in capsys.readouterr().out


def test_checkpoint_of_a_collapsed_scale_loads_above_zero():
    Run("O1")
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 0.0, "unskipped": 0}})
    assert scale() > 0


def test_refused_checkpoint_changes_nothing():
    with pytest.raises(RuntimeError, match=r"Call amp\.initialize before"):
        amp.load_state_dict({})
    Run("O1")
    with pytest.raises(RuntimeError, match='"epoch"'):
        amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}, "epoch": 3})
    assert scale() == 65536.0


@pytest.mark.parametrize("train_first", [False, True])
def test_assigning_the_scale(train_first):
    run = Run("O1")
    if train_first:
        run.train(OK)
    scaler = _amp_state.loss_scalers[0]
    scaler._loss_scale = 2**20
    with amp.scale_loss(torch.ones(()), run.optimizer) as scaled:
        assert scaled == scaler.loss_scale() == 2**20
    assert scaler._unskipped == 1 + train_first


def test_ceiling_does_not_pull_down_an_assigned_scale():
    run = Run("O1", max_loss_scale=8.0)
    _amp_state.loss_scalers[0]._loss_scale = 1024.0
    assert [step["scalers"][0][0] for step in run.train(OK, BIG)] == [1024.0, 512.0]


def test_assigning_the_growth_window():
    run = Run("O1", loss_scale="dynamic")
    _amp_state.loss_scalers[0]._scale_seq_len = 2
    run.train(OK, OK)
    assert scale() == 2.0**17


def test_assignment_that_would_do_nothing_fails():
    Run("O1")
    with pytest.raises(AttributeError):
        _amp_state.loss_scalers[0]._has_overflow = True
    with pytest.raises(AttributeError):
        _amp_state.opt_properties.loss_scale = 2.0


def test_opt_properties():
    assert not hasattr(_amp_state, "opt_properties")
    Run("O2", loss_scale="128")
    properties = _amp_state.opt_properties
    assert (properties.master_weights, properties.loss_scale) == (True, 128.0)
    assert properties.options["cast_model_type"] == torch.float16


def test_stash():
    run = Run("O2", torch.nn.Sequential(mlp(), torch.nn.BatchNorm1d(2)))
    stash, weights, masters = run.optimizer._amp_stash, list(run.model.parameters()), run.masters()
    assert_equal([*stash.fp16_groups[0], *stash.all_fp16_params], weights[:4] * 2)
    assert_equal(
        [*stash.fp32_from_fp16_groups[0], *stash.all_fp32_from_fp16_params], masters[:4] * 2
    )
    assert_equal([*stash.all_fp32_from_fp32_params, *stash.all_fp32_params], weights[4:] * 2)
    run.backward(BIG, delay_unscale=True)
    assert (stash.params_have_scaled_gradients, stash.already_patched) == (True, False)
    run.backward()
    assert (stash.params_have_scaled_gradients, stash.already_patched) == (False, True)
    run.optimizer.step()
    assert not stash.already_patched
