import copy
import io
import sys
import types

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from amp_shim import fp16_utils
from amp_shim.fp16_utils import DynamicLossScaler, FP16_Optimizer, LossScaler


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1))


def loss_of(model, step):
    x = torch.randn(16, 4, generator=torch.Generator().manual_seed(step))
    return model(x.to(next(model.parameters()).device)).float().square().mean()


def halved(device="cpu", optimizer=torch.optim.SGD, **options):
    model = fp16_utils.network_to_half(network().to(device))
    return model, FP16_Optimizer(optimizer(model.parameters(), lr=0.1), verbose=False, **options)


def dynamic(**arguments):
    return {"dynamic_loss_scale": True, "dynamic_loss_args": arguments}


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, step))
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("update_each_pass", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"static_loss_scale": 128}, dynamic(init_scale=2, scale_window=2)]
)
def test_accumulates_and_clips_like_float32(options, update_each_pass, device):
    model, optimizer = halved(device, **options)
    reference = network().to(device)
    plain = torch.optim.SGD(reference.parameters(), lr=0.1)
    for step in range(3):
        optimizer.zero_grad()
        plain.zero_grad()
        for micro in range(3):
            loss = loss_of(model, 3 * step + micro)
            optimizer.backward(loss, update_master_grads=update_each_pass)
            loss_of(reference, 3 * step + micro).backward()
        if not update_each_pass:
            optimizer.update_master_grads()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        assert_close(optimizer.clip_master_grads(0.5), norm, rtol=0.01, atol=0)
        optimizer.step()
        plain.step()
    actual = [param.float() for param in model.parameters()]
    assert_close(actual, list(reference.parameters()), rtol=0, atol=1e-3)


def test_masters_keep_updates_too_small_for_float16():
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    optimizer = FP16_Optimizer(torch.optim.SGD([weight], lr=1e-4), verbose=False)
    for _ in range(100):
        optimizer.zero_grad(set_grads_to_None=True)
        optimizer.backward(weight.sum())
        optimizer.step()
    assert weight.item() == pytest.approx(0.99, abs=5e-4)


def test_overflow_skips_the_step_and_halves_the_scale(capsys):
    model, optimizer = halved(**dynamic(init_scale=2**30))
    before = copy.deepcopy(list(model.parameters()))
    assert optimizer.loss_scale == 2**24
    assert_close(train(model, optimizer, [0]), before, rtol=0, atol=0)
    assert optimizer.overflow
    assert optimizer.clip_master_grads(1) == -1
    assert optimizer.inspect_master_grad_data() is None
    assert optimizer.loss_scale == 2**23
    assert "Gradient overflow" in capsys.readouterr().out

    optimizer.loss_scale = 8
    assert not torch.equal(train(model, optimizer, [1])[0], before[0])


def test_a_static_scale_never_skips():
    model, optimizer = halved(static_loss_scale=2**30)
    assert not train(model, optimizer, [0])[0].isfinite().all()
    assert not optimizer.overflow


def test_closure_is_repeated_until_the_scale_fits():
    model, optimizer = halved(optimizer=torch.optim.LBFGS, **dynamic(init_scale=2**24))
    factor = 1

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, 0) * factor
        optimizer.backward(loss)
        return loss.detach()

    assert optimizer.step(closure) > 2 * loss_of(model, 0)
    assert optimizer.loss_scale < 2**24
    factor = float("nan")
    with pytest.raises(RuntimeError, match="loss itself"):
        optimizer.step(closure)


def round_trip(state):
    file = io.BytesIO()
    torch.save(state, file)
    return file.getvalue()


def test_resumes_exactly():
    model, optimizer = halved(optimizer=torch.optim.Adam, **dynamic(init_scale=4, scale_window=3))
    train(model, optimizer, range(4))
    other_model, other = halved(optimizer=torch.optim.Adam)
    other_model.load_state_dict(model.state_dict())
    saved = io.BytesIO(round_trip(optimizer.state_dict()))
    other.load_state_dict(torch.load(saved, weights_only=True))
    steps = range(4, 7)
    assert_close(train(other_model, other, steps), train(model, optimizer, steps), rtol=0, atol=0)
    assert other.loss_scale == optimizer.loss_scale == 16


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older torch.load needs the launcher")
@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "apex.amp.scaler.LossScaler",
            {"_loss_scale": 64.0, "_unskipped": 8, "_scale_seq_len": 10, "_min_loss_scale": None},
        ),
        (
            "apex.fp16_utils.loss_scaler.DynamicLossScaler",
            {"cur_scale": 64, "cur_iter": 12, "last_overflow_iter": 3, "scale_window": 10},
        ),
    ],
)
def test_loads_the_scaler_that_apex_pickled(path, fields, monkeypatch):
    model, optimizer = halved()
    module, _, name = path.rpartition(".")
    cls = type(name, (), {"__module__": module})
    scaler = cls()
    vars(scaler).update(fields)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "apex", types.ModuleType("apex"))
        patch.setitem(sys.modules, module, types.SimpleNamespace(**{name: cls}))
        state = {**optimizer.state_dict(), "loss_scaler": scaler, "dynamic_loss_scale": True}
        saved = round_trip(state)

    optimizer.load_state_dict(torch.load(io.BytesIO(saved)))
    train(model, optimizer, [0])
    assert optimizer.loss_scale == 64
    train(model, optimizer, [1])
    assert optimizer.loss_scale == 128


def test_refusals():
    with pytest.raises(NotImplementedError, match="scale_factor"):
        halved(**dynamic(scale_factor=4))
    with pytest.raises(TypeError, match="float64"):
        FP16_Optimizer(torch.optim.SGD(network().double().parameters(), lr=1))
    other = FP16_Optimizer(torch.optim.SGD(network().parameters(), lr=1), verbose=False)
    with pytest.raises(ValueError, match="do not match"):
        halved()[1].load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match="state_dict"):
        copy.deepcopy(other)


@pytest.mark.parametrize("convert", [fp16_utils.network_to_half, fp16_utils.FP16Model])
def test_halving_spares_batch_norm(convert):
    model = convert(network())
    halves = [param.dtype == torch.float16 for param in model.parameters()]
    assert halves == [True, True, False, False, True, True]
    assert_close(loss_of(model, 0), loss_of(network(), 0), rtol=0.01, atol=0)


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_by_hand_equal_fp16_optimizer(flat):
    model = fp16_utils.network_to_half(network())
    params, masters = fp16_utils.prep_param_lists(model, flat)
    optimizer = torch.optim.SGD(masters, lr=0.1)
    for step in range(3):
        model.zero_grad()
        optimizer.zero_grad()
        loss_of(model, step).backward()
        fp16_utils.model_grads_to_master_grads(params, masters, flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(params, masters, flat)
    assert_close(params, train(*halved(), range(3)))


def test_standalone_scalers():
    weight = nn.Parameter(torch.ones(2))
    LossScaler(8).backward(weight.sum())
    assert fp16_utils.to_python_float(weight.grad[0]) == 8

    scaler, scales = DynamicLossScaler(init_scale=2, scale_window=2), []
    for value in [float("inf"), float("nan"), 1, 1, 1, 1]:
        weight.grad[0] = value
        scaler.update_scale(scaler.has_overflow([weight]))
        scales.append(scaler.loss_scale)
    assert scales == [1, 1, 1, 2, 2, 4]
