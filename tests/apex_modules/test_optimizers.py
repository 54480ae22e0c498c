import copy
import inspect
import io
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from amp_shim.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedNovoGrad,
    FusedSGD,
    _batch,
)
from tests.apex_modules import update_rules

SHAPES = [(5, 3), (7,), (), (2, 3, 4, 2)]
ALL = [FusedAdam, partial(FusedSGD, momentum=0.9), FusedLAMB, FusedNovoGrad, FusedAdagrad]
every_optimizer = pytest.mark.parametrize("make", ALL)


def parameters(device="cpu", dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator) for shape in SHAPES]
    values[1].zero_()  # A bias: its norm of zero is a special case in LAMB.
    return [nn.Parameter(value.to(device, dtype)) for value in values]


def give_gradients(params, step):
    generator = torch.Generator().manual_seed(step)
    size = 1 if step % 2 else 0.05  # On both sides of LAMB's clip.
    for param in params:
        param.grad = (size * torch.randn(param.shape, generator=generator)).to(param)


def train(optimizer, steps=range(1, 7)):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        give_gradients(params, step)
        optimizer.step()
    return params


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedAdam, partial(torch.optim.AdamW, weight_decay=0), {}),
        (FusedAdam, torch.optim.AdamW, {"weight_decay": 0.1, "betas": (0.5, 0.9), "eps": 0.1}),
        (partial(FusedAdam, adam_w_mode=False), torch.optim.Adam, {"weight_decay": 0.1}),
        (FusedSGD, torch.optim.SGD, {}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9, "nesterov": True}),
        (FusedAdagrad, torch.optim.Adagrad, {}),
        (FusedAdagrad, torch.optim.Adagrad, {"weight_decay": 0.1, "eps": 0.1}),
    ],
)
def test_matches_torch(ours, theirs, options, device):
    assert_close(
        train(ours(parameters(device), lr=0.1, **options)),
        train(theirs(parameters(device), lr=0.1, **options)),
    )


RULES = {
    FusedAdam: update_rules.adam,
    FusedLAMB: update_rules.lamb,
    FusedNovoGrad: update_rules.novograd,
    FusedSGD: update_rules.sgd,
    FusedAdagrad: update_rules.adagrad,
}


@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (FusedAdam, {"weight_decay": 0.1, "adam_w_mode": True, "bias_correction": False}),
        (FusedAdam, {"weight_decay": 0.1, "adam_w_mode": False, "bias_correction": False}),
        (FusedSGD, {"weight_decay": 0.1, "momentum": 0.9, "wd_after_momentum": True}),
        (FusedAdagrad, {"weight_decay": 0.1, "adagrad_w_mode": True}),
        (FusedLAMB, {}),
        (FusedLAMB, {"weight_decay": 0}),
        (FusedLAMB, {"weight_decay": 0, "use_nvlamb": True}),
        (FusedLAMB, {"weight_decay": 0.1, "adam_w_mode": False}),
        (FusedLAMB, {"bias_correction": False, "grad_averaging": False}),
        (FusedLAMB, {"max_grad_norm": float("inf")}),
        (FusedNovoGrad, {}),
        (FusedNovoGrad, {"weight_decay": 0.1}),
        (FusedNovoGrad, {"weight_decay": 0.1, "reg_inside_moment": True}),
        (FusedNovoGrad, {"bias_correction": False, "grad_averaging": False}),
        (FusedNovoGrad, {"norm_type": 0}),
        (FusedNovoGrad, {"init_zero": True}),
    ],
)
def test_follows_the_update_rule(cls, options, device):
    params = parameters(device)
    optimizer = cls(params, lr=0.1, **options)
    weights, states = [p.detach().double() for p in params], [{} for _ in params]
    for step in range(1, 7):
        give_gradients(params, step)
        RULES[cls](weights, [p.grad.double() for p in params], states, step, 0.1, **options)
        optimizer.step()
    assert_close(params, [weight.float() for weight in weights], rtol=1e-4, atol=1e-5)


def test_adam_counts_steps_by_group():
    params = parameters()
    optimizer = FusedAdam(params, lr=0.1)
    weights, states = [p.detach().double() for p in params], [{} for _ in params]
    for step in range(1, 5):
        give_gradients(params, step)
        if step < 3:
            params[0].grad = None
        grads = [None if p.grad is None else p.grad.double() for p in params]
        update_rules.adam(weights, grads, states, step, 0.1, 0, True, True)
        optimizer.step()
    assert_close(params, [weight.float() for weight in weights])


def test_lamb_clips_across_groups():
    params = parameters()
    groups = [{"params": params[:2]}, {"params": params[2:]}]
    assert_close(train(FusedLAMB(groups, lr=0.1)), train(FusedLAMB(parameters(), lr=0.1)))


@every_optimizer
def test_batch_size_changes_nothing(make, monkeypatch):
    expected = train(make(parameters(), lr=0.1))
    monkeypatch.setattr(_batch, "BATCH_ELEMENTS", 8)
    assert_close(train(make(parameters(), lr=0.1)), expected, rtol=0, atol=0)


@every_optimizer
def test_memory_format_changes_nothing(make, device):
    params = parameters(device)
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    assert_close(train(make(params, lr=0.1)), train(make(parameters(device), lr=0.1)))


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_dtypes_track_float32(make, dtype, device):
    params = parameters(device, dtype)[:2] + parameters(device)[2:]
    train(make(params, lr=0.05), steps=[1, 3])
    expected = train(make(parameters(device), lr=0.05), steps=[1, 3])
    assert params[0].dtype == dtype
    assert_close([p.float() for p in params], expected, rtol=0.01, atol=0.005)


@every_optimizer
def test_step_leaves_gradients_alone(make):
    params = train(make(parameters(), lr=0.1, weight_decay=0.1), steps=[1])
    untouched = parameters()
    give_gradients(untouched, 1)
    assert_close([p.grad for p in params], [p.grad for p in untouched], rtol=0, atol=0)


@every_optimizer
def test_step_without_gradients_changes_nothing(make):
    params = parameters()
    make(params, lr=0.1).step()
    assert_close(params, parameters(), rtol=0, atol=0)


@every_optimizer
def test_closure(make):
    params = parameters()

    def closure():
        loss = params[0].square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        before = make(params, lr=0.01).step(closure)
    assert params[0].square().sum() < before


@every_optimizer
@pytest.mark.parametrize("set_grad_none", [True, False])
def test_zero_grad(make, set_grad_none):
    optimizer = make(parameters(), lr=0.1, set_grad_none=set_grad_none)
    params = train(optimizer, steps=[1])
    optimizer.zero_grad()
    assert all(p.grad is None if set_grad_none else not p.grad.any() for p in params)
    optimizer.zero_grad(set_to_none=True)
    assert all(p.grad is None for p in params)


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_resumes_exactly(make, dtype):
    first = make(parameters(dtype=dtype), lr=0.1)
    params = train(first, steps=[1, 3])
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    second = make(copy.deepcopy(params), lr=123.0)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_close(train(second, steps=[4, 5]), train(first, steps=[4, 5]), rtol=0, atol=0)


@pytest.mark.parametrize(
    "make",
    [
        partial(FusedAdam, adam_w_mode=False),
        partial(FusedSGD, momentum=0.9, wd_after_momentum=True),
        partial(FusedLAMB, adam_w_mode=False),
        partial(FusedNovoGrad, reg_inside_moment=True),
        partial(FusedAdagrad, adagrad_w_mode=True),
    ],
)
def test_copies_keep_their_options(make):
    optimizer = make(parameters(), lr=0.1, weight_decay=0.1)
    assert_close(train(copy.deepcopy(optimizer)), train(optimizer), rtol=0, atol=0)


COMMON = {"lr", "weight_decay", "params"}
ADAM_LIKE = COMMON | {"bias_correction", "betas", "eps", "step"}


@pytest.mark.parametrize(
    ("make", "group_keys", "state_keys"),
    [
        (ALL[0], ADAM_LIKE, {"exp_avg", "exp_avg_sq"}),
        (ALL[1], COMMON | {"momentum", "dampening", "nesterov"}, {"momentum_buffer"}),
        (ALL[2], ADAM_LIKE | {"grad_averaging", "max_grad_norm"}, {"exp_avg", "exp_avg_sq"}),
        (
            ALL[3],
            ADAM_LIKE | {"grad_averaging", "norm_type", "init_zero", "exp_avg_sq"},
            {"exp_avg"},
        ),
        (ALL[4], COMMON | {"eps"}, {"sum"}),
    ],
)
def test_checkpoints_have_the_keys_that_apex_wrote(make, group_keys, state_keys):
    optimizer = make(parameters(), lr=0.1)
    train(optimizer)
    saved = optimizer.state_dict()
    assert set(saved["param_groups"][0]) == group_keys
    assert set(saved["state"][0]) == state_keys


def test_adam_loads_an_apex_checkpoint_without_rounding_its_moments():
    param = nn.Parameter(torch.ones(1, dtype=torch.float16))
    optimizer = FusedAdam([param])
    group = {"lr": 0.5, "bias_correction": True, "betas": (0.9, 0.999), "eps": 1e-8}
    moments = {"exp_avg": torch.tensor([1e-5]), "exp_avg_sq": torch.tensor([1e-10])}
    optimizer.load_state_dict(
        {
            "state": {0: moments},
            "param_groups": [{**group, "weight_decay": 0.0, "step": 50_000, "params": [0]}],
        }
    )
    param.grad = torch.zeros_like(param)
    optimizer.step()
    assert param.item() == pytest.approx(1 - 0.5 * 0.9, abs=2e-3)


def test_novograd_stores_norms_for_half_parameters_first():
    params = [nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(9, dtype=torch.float16))]
    optimizer = FusedNovoGrad(params)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    stored = optimizer.state_dict()["param_groups"][0]["exp_avg_sq"]
    assert_close(stored, [torch.tensor([3.0]), torch.tensor([2.0])])


def test_adam_resumes_a_run_of_torch_adamw():
    theirs = torch.optim.AdamW(parameters(), lr=0.1)
    ours = FusedAdam(copy.deepcopy(train(theirs)))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(train(ours), train(theirs))

    with pytest.raises(ValueError, match="amsgrad=True"):
        ours.load_state_dict(torch.optim.AdamW(parameters(), amsgrad=True).state_dict())


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (
            FusedAdam,
            "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 adam_w_mode=True "
            "weight_decay=0.0 amsgrad=False set_grad_none=True capturable=False "
            "master_weights=False",
        ),
        (
            FusedSGD,
            "lr=None momentum=0 dampening=0 weight_decay=0 nesterov=False wd_after_momentum=False "
            "materialize_master_grads=True set_grad_none=False",
        ),
        (
            FusedLAMB,
            "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-06 weight_decay=0.01 "
            "amsgrad=False adam_w_mode=True grad_averaging=True set_grad_none=True "
            "max_grad_norm=1.0 use_nvlamb=False",
        ),
        (
            FusedNovoGrad,
            "lr=0.001 bias_correction=True betas=(0.9, 0.999) eps=1e-08 weight_decay=0.0 "
            "amsgrad=False reg_inside_moment=False grad_averaging=True norm_type=2 "
            "init_zero=False set_grad_none=True",
        ),
        (
            FusedAdagrad,
            "lr=0.01 eps=1e-10 weight_decay=0.0 set_grad_none=True adagrad_w_mode=False",
        ),
    ],
)
def test_argument_order_and_defaults(cls, arguments):
    _, *rest = inspect.signature(cls).parameters.values()
    positional = [each for each in rest if each.kind is not each.KEYWORD_ONLY]
    assert " ".join(f"{each.name}={each.default}" for each in positional) == arguments


@pytest.mark.parametrize(
    ("cls", "options", "error", "message"),
    [
        (FusedAdam, {"amsgrad": True}, RuntimeError, "amsgrad"),
        (FusedLAMB, {"amsgrad": True}, RuntimeError, "amsgrad"),
        (FusedNovoGrad, {"amsgrad": True}, RuntimeError, "amsgrad"),
        (FusedAdam, {"capturable": True}, NotImplementedError, "torch.optim.AdamW"),
        (FusedAdam, {"master_weights": True}, NotImplementedError, "O2"),
        (FusedLAMB, {"max_grad_norm": 0}, ValueError, "inf"),
        (FusedNovoGrad, {"norm_type": 1}, RuntimeError, "norm_type"),
        (FusedSGD, {}, ValueError, "needs lr"),
        (FusedSGD, {"lr": -1}, ValueError, "negative"),
        (FusedSGD, {"lr": 1, "nesterov": True}, ValueError, "momentum"),
    ],
)
def test_refuses(cls, options, error, message):
    with pytest.raises(error, match=message):
        cls(parameters(), **options)


def test_sgd_takes_lr_from_groups():
    grouped = FusedSGD([{"params": parameters(), "lr": 0.1}])
    assert_close(train(grouped), train(FusedSGD(parameters(), 0.1)))


@every_optimizer
def test_sparse_gradients_are_refused_before_anything_changes(make):
    params = parameters()
    optimizer = make([{"params": params[1:]}, {"params": params[:1]}], lr=0.1)
    give_gradients(params, 1)
    params[0].grad = params[0].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert_close(params, parameters(), rtol=0, atol=0)


def test_novograd_refuses_a_changing_set_of_gradients():
    optimizer = FusedNovoGrad(parameters())
    train(optimizer)[0].grad = None
    with pytest.raises(RuntimeError, match="same parameters"):
        optimizer.step()
