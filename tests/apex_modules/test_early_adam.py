"""The BERT recipe of 2019: ``FP16_Optimizer`` around ``FusedAdam(max_grad_norm=...)``."""

import copy
import io
import math

import pytest
import torch
from torch import nn

import amp_shim as amp
from amp_shim import optimizers
from amp_shim.contrib import optimizers as contrib

both_packages = pytest.mark.parametrize("package", [optimizers, contrib], ids=["early", "contrib"])


def groups(model):
    weights, biases = [[getattr(layer, name) for layer in model] for name in ("weight", "bias")]
    return [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0.0}]


def build(package, device="cpu", wrapper=None, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 2)).to(device).half()
    adam = package.FusedAdam(groups(model), lr=0.01, **options)
    return model, package.FP16_Optimizer(adam, **wrapper or {"static_loss_scale": 128})


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).double().cpu()


def loss_with_gradients(model, step):
    """A loss, and its gradients by group. They are exact in float16, and large at odd steps."""
    generator = torch.Generator().manual_seed(step)
    weights = [group["params"] for group in groups(model)]
    grads = [
        [torch.randint(-8, 9, p.shape, generator=generator) / (2 if step % 2 else 64) for p in ps]
        for ps in weights
    ]
    pairs = zip(weights[0] + weights[1], grads[0] + grads[1], strict=True)
    return sum((p.float() * g.to(p.device)).sum() for p, g in pairs), list(map(flat, grads))


def reference(model, steps, max_grad_norm=0, bias_correction=True, eps_inside_sqrt=False, eps=1e-8):
    """apex's kernel, in float64."""
    results = []
    for index, group in enumerate(groups(model)):
        weight, mean, square = flat(group["params"]), 0, 0
        for step in range(1, steps + 1):
            grad = loss_with_gradients(model, step)[1][index]
            if max_grad_norm > 0:
                grad = grad / max(1, (grad.norm() + 1e-6) / max_grad_norm)
            mean, square = 0.9 * mean + 0.1 * grad, 0.999 * square + 0.001 * grad**2
            root = (square + eps).sqrt() if eps_inside_sqrt else square.sqrt() + eps
            size = math.sqrt(1 - 0.999**step) / (1 - 0.9**step) if bias_correction else 1
            weight = weight - 0.01 * size * (mean / root + group["weight_decay"] * weight)
        results.append(weight)
    return torch.cat(results)


def train(model, optimizer, steps, gain=1):
    for step in steps:
        optimizer.backward(loss_with_gradients(model, step)[0] * gain)
        optimizer.step()
        optimizer.zero_grad()
    return flat(param for group in optimizer.param_groups for param in group["params"])


@both_packages
@pytest.mark.parametrize(
    "options",
    [
        {"bias_correction": False, "max_grad_norm": 1.0},
        {"max_grad_norm": -1, "eps": 0.01},
        {"eps_inside_sqrt": True, "eps": 0.01},
        {"eps": 0.01},
    ],
)
def test_update_rule(package, device, options):
    model, optimizer = build(package, device, **options)
    expected = reference(model, 6, **options)
    masters = train(model, optimizer, range(1, 7))
    torch.testing.assert_close(masters, expected, rtol=0, atol=1e-6)
    weights = flat(param for group in groups(model) for param in group["params"])
    assert weights.equal(masters.half().double())


@both_packages
def test_under_amp(package):
    model = build(package)[0].float()
    expected = reference(model, 4, max_grad_norm=1.0)
    optimizer = copy.copy(package.FusedAdam(groups(model), lr=0.01, max_grad_norm=1.0))
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=128.0, verbosity=0)
    try:
        for step in range(1, 5):
            with amp.scale_loss(loss_with_gradients(model, step)[0], optimizer) as scaled:
                scaled.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(flat(amp.master_params(optimizer)), expected, rtol=0, atol=1e-6)
    finally:
        amp.reset()


@both_packages
def test_an_overflow_is_skipped_under_a_static_scale_too(package):
    model, optimizer = build(package)
    assert train(model, optimizer, []).equal(train(model, optimizer, [1], gain=1e6))
    assert (optimizer.cur_scale, optimizer.cur_iter) == (128, 1)


def test_dynamic_scale():
    model, optimizer = build(optimizers, wrapper={"dynamic_loss_scale": True})
    optimizer.scale_window, scales = 2, []
    for gain in (1e6, 1e-3, 1e-3, 1e-3, 1e-3):
        train(model, optimizer, [1], gain)
        scales.append(math.log2(optimizer.cur_scale))
    assert scales == [15, 15, 16, 16, 17]


@pytest.mark.parametrize(
    ("package", "key"), [(optimizers, "fp32_groups_flat"), (contrib, "fp32_groups")]
)
def test_resuming_is_exact(package, key):
    options = {"wrapper": {"dynamic_loss_scale": True}, "max_grad_norm": 1.0}
    model, optimizer = build(package, **options)
    train(model, optimizer, range(5))
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    expected = train(model, optimizer, range(5, 9))

    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert key in state
    model, optimizer = build(package, **options)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    assert train(model, optimizer, range(5, 9)).equal(expected)


def test_refusals():
    model, optimizer = build(optimizers)
    optimizer.backward(model[0].bias.sum())
    with pytest.raises(RuntimeError, match="3 parameters have no gradient"):
        optimizer.step()
    with pytest.raises(TypeError, match="takes a FusedAdam, not AdamW"):
        optimizers.FP16_Optimizer(torch.optim.AdamW(model.parameters()))
    with pytest.raises(ValueError, match="adam_w_mode=False"):
        optimizers.FusedAdam(model.parameters(), adam_w_mode=False, max_grad_norm=1.0)
