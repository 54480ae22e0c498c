"""O1: where casts apply, and where they must not."""

import os
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import amp_shim as amp
from tests.shim.training import (
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    grid,
    linear,
    mlp,
    score,
    snapshot,
    true_grads,
)

pytestmark = pytest.mark.usefixtures("device")


def product_dtype():
    return (batch(0) @ grid(3, 2)).dtype


def test_criterion_with_weights_outside_the_model():
    run = Run("O1")
    criterion = nn.CrossEntropyLoss(weight=torch.tensor([1.0, 2.0]))
    assert criterion(run.model(batch(0)), torch.tensor([0, 1, 1, 0])).dtype == torch.float32


def test_binary_cross_entropy():
    run = Run("O1", loss_scale=128.0)
    loss = nn.BCELoss()(run.model(batch(0)).float().sigmoid(), torch.ones(4, 2))
    assert run.train_on(loss)["applied"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_new_thread(dtype):
    Run("O1", dtype=dtype)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.mm, batch(0), grid(3, 2)).result().dtype == dtype
        assert not pool.submit(torch.is_autocast_cache_enabled).result()


def test_thread_that_was_already_running_follows_initialize_and_reset():
    model, inputs = mlp(), batch(0)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model, inputs).result().dtype == torch.float32
        Run("O1", model)
        assert pool.submit(model[0], inputs).result().dtype == torch.float16
        amp.reset()
        assert pool.submit(model, inputs).result().dtype == torch.float32


def test_profiler_of_new_threads_is_kept():
    events = []
    threading.setprofile(lambda frame, event, arg: events.append(event))
    try:
        Run("O1")
        with ThreadPoolExecutor(1) as pool:
            pool.submit(print).result()
        amp.reset()
    finally:
        threading.setprofile(None)
    assert {"call", "return"} <= set(events)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_forked_loader_prepares_data_in_float32():
    Run("O1")
    with torch.device("cpu"):
        loader = torch.utils.data.DataLoader(
            [0],
            num_workers=1,
            multiprocessing_context="fork",
            collate_fn=lambda _: str(product_dtype()),
        )
        assert list(loader) == ["torch.float32"]


def test_scripts_own_autocast_blocks_are_obeyed(device):
    run = Run("O1")
    with torch.autocast(device, enabled=False):
        assert product_dtype() == torch.float32
    with torch.autocast(device, torch.bfloat16):
        assert product_dtype() == torch.bfloat16
    for _ in range(2):
        with torch.autocast(device, cache_enabled=True):
            cached = run.model(batch(0))
        assert_equal([cached], [run.model(batch(0))])
        run.train(OK)


@pytest.mark.parametrize("block", ["autocast", "inference_mode"])
def test_casts_outlast_a_block_around_initialize(device, block):
    model = linear()
    with torch.autocast(device, torch.bfloat16) if block == "autocast" else torch.inference_mode():
        amp.initialize(model, verbosity=0)
    assert model(batch(0)).dtype == product_dtype() == torch.float16
    amp.reset()
    assert product_dtype() == torch.float32


@pytest.mark.parametrize("how", ["method", "autograd.backward", "autograd.grad"])
def test_backward_of_a_float32_block_stays_float32(how):
    run = Run("O1", loss_scale=2.0**24)
    with amp.disable_casts():
        loss = run.loss()
    with amp.scale_loss(loss, run.optimizer) as scaled:
        if how == "method":
            (scaled + 0).backward()
        elif how == "autograd.backward":
            torch.autograd.backward([scaled])
        else:
            run.model.weight.grad, run.model.bias.grad = torch.autograd.grad(scaled, run.masters())
    assert_equal(run.grads(), true_grads(0))


class LegacyLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, inputs, weight):
        ctx.save_for_backward(inputs, weight)
        return inputs @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        if torch.is_autocast_enabled(grad.device.type):
            assert not torch.is_autocast_cache_enabled()
        inputs, weight = ctx.saved_tensors
        return grad @ weight, grad.t() @ inputs


def test_legacy_function_has_casts_in_backward():
    run = Run("O1")
    with amp.scale_loss(score(LegacyLinear.apply(batch(0), run.model.weight)), run.optimizer) as s:
        torch.set_autocast_cache_enabled(True)  # As it is in autograd's GPU threads.
        s.backward()
    assert_equal(run.grads()[:1], true_grads(0)[:1])


def test_function_that_ran_uncast_has_none_in_backward():
    run = Run("O1", loss_scale=2.0**24)
    with amp.disable_casts():
        loss = score(LegacyLinear.apply(batch(0), run.model.weight))
    backward(loss, run.optimizer)
    assert_equal(run.grads()[:1], true_grads(0)[:1])


class HandWrittenCheckpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, inputs):
        ctx.module, ctx.inputs = module, inputs
        return module(inputs)

    @staticmethod
    def backward(ctx, grad):
        inputs = ctx.inputs.detach().requires_grad_()
        with torch.enable_grad():
            ctx.module(inputs).backward(grad)
        return None, inputs.grad


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "recompute",
    [
        lambda module, inputs: checkpoint(module, inputs, use_reentrant=True),
        lambda module, inputs: checkpoint(module, inputs, use_reentrant=False),
        HandWrittenCheckpoint.apply,
    ],
    ids=["reentrant", "non-reentrant", "hand-written"],
)
def test_activation_checkpointing_is_exact(level, recompute):
    run = Run(level, mlp(), loss_scale=128.0)
    inputs = torch.randn(4, 3, requires_grad=True)
    backward(score(run.model(inputs)), run.optimizer)
    expected = snapshot(run.grads())
    run.optimizer.zero_grad()
    backward(score(recompute(run.model, inputs)), run.optimizer)
    assert_equal(run.grads(), expected)


def test_decorators_reach_into_lists_and_follow_dtype(capsys):
    @amp.half_function
    def dtypes(pair):
        return [tensor.dtype for tensor in pair]

    Run("O1", dtype=torch.bfloat16, verbosity=2)
    assert dtypes([grid(2), torch.arange(2)]) == [torch.bfloat16, torch.int64]
    assert capsys.readouterr().out.endswith("Float->BFloat16 (dtypes)\n")


def test_decorated_method_and_registered_class_attributes():
    class Op(torch.autograd.Function):
        @staticmethod
        def forward(ctx, inputs):
            return inputs.clone()

    class Layer:
        @amp.float_function
        def method(self, inputs):
            return inputs

        @staticmethod
        def static(inputs):
            return inputs

    amp.register_float_function(Op, "apply")
    amp.register_float_function(Layer, "static")
    Run("O1")
    functions = [Op.apply, Layer().method, Layer().static]
    assert {function(grid(2).half()).dtype for function in functions} == {torch.float32}
    amp.reset()
    assert "apply" not in vars(Op)
    assert Layer().static(grid(2).half()).dtype == torch.float16


def test_registering_too_late_warns():
    Run("O1")
    with pytest.warns(UserWarning, match="Call it before amp.initialize"):
        amp.register_half_function(types.SimpleNamespace(fn=print), "fn")


def test_old_handle_casts_but_does_not_scale():
    handle = amp.init()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        assert handle is amp._amp_state.handle
        assert handle.is_active()
        assert product_dtype() == torch.float16
        with handle._disable_casts():
            assert product_dtype() == torch.float32
        with pytest.raises(RuntimeError, match=r"amp\.initialize"):
            handle.scale_loss(grid(1), None)
        handle._deactivate()
        assert product_dtype() == torch.float32


def test_disabled_handle_passes_the_loss_through():
    handle, loss = amp.init(enabled=False), grid(1)
    with handle.scale_loss(loss, None) as scaled:
        assert scaled is loss
    assert not handle.is_active()
    assert product_dtype() == torch.float32
