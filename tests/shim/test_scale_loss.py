import random
import warnings

import pytest
import torch
from torch import nn

import amp_shim as amp
from amp_shim._scaling.stall import PATIENCE
from tests.shim.training import (
    BIG,
    INF,
    NAN,
    OK,
    Run,
    assert_equal,
    backward,
    batch,
    grid,
    linear,
    mlp,
    scale,
    score,
    sgd,
    true_grads,
)

pytestmark = pytest.mark.usefixtures("device")
o1_and_o2 = pytest.mark.parametrize("level", ["O1", "O2"])


@pytest.mark.parametrize("passes", [1, 3])
def test_o1_is_bit_equal_to_a_native_loop(device, passes):
    inputs, targets = torch.randn(12, passes, 4, 3), torch.randn(12, passes, 4, 2)
    inputs[4, -1] = INF
    native, shimmed = mlp(), mlp()
    shimmed.load_state_dict(native.state_dict())

    optimizer, scaler = torch.optim.AdamW(native.parameters()), torch.amp.GradScaler(device, 1024)
    for xs, ys in zip(inputs, targets, strict=True):
        optimizer.zero_grad()
        for x, y in zip(xs, ys, strict=True):
            with torch.autocast(device, torch.float16):
                loss = nn.functional.mse_loss(native(x), y)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(native.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()

    run = Run("O1", shimmed, torch.optim.AdamW(shimmed.parameters()), max_loss_scale=1024)
    for xs, ys in zip(inputs, targets, strict=True):
        run.optimizer.zero_grad()
        for x, y in zip(xs, ys, strict=True):
            backward(nn.functional.mse_loss(shimmed(x), y), run.optimizer)
        nn.utils.clip_grad_norm_(run.masters(), 0.5)
        run.optimizer.step()

    assert_equal(shimmed.parameters(), native.parameters())
    assert scale() == scaler.get_scale() == 512


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(
    ("level", "options"), [("O1", {}), ("O2", {}), ("O2", {"master_weights": False})]
)
def test_any_sequence_of_calls_follows_the_rules(level, options, seed):
    """Against a model of apex's arithmetic: the sum of gradients, the scales, and the skips."""
    rng = random.Random(seed)
    model = linear()
    run = Run(level, model, sgd(model, lr=0.0), num_losses=2, max_loss_scale=4096, **options)
    steps = []
    run.optimizer.register_step_post_hook(lambda *_: steps.append(None))
    scalers = [[4096.0, 0], [4096.0, 0]]

    for _ in range(4):
        rng.choice([run.optimizer, model]).zero_grad()
        summed, doomed, unchecked_overflow = [], False, False
        count = rng.randint(1, 4)
        for position in range(count):
            delay = position < count - 1 and rng.random() < 0.4
            loss_id, overflow = rng.randrange(2), rng.random() < 0.15
            summed.append(run.batches)
            run.backward(BIG if overflow else OK, loss_id=loss_id, delay_unscale=delay)
            unchecked_overflow |= overflow
            if delay:
                continue
            value, clean = scalers[loss_id]
            scalers[loss_id] = [value / 2, 0] if unchecked_overflow else [value, clean + 1]
            doomed, unchecked_overflow = doomed or unchecked_overflow, False
        if not doomed:
            assert_equal([grad.float() for grad in run.grads()], true_grads(*summed))
        steps.clear()
        assert run.step()["scalers"] == scalers
        assert bool(steps) != doomed


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("after_backward", [False, True])
@pytest.mark.parametrize("delay", [False, True])
def test_exception_leaves_no_scaled_gradients(level, after_backward, delay):
    run = Run(level, loss_scale="dynamic")
    run.backward(delay_unscale=delay)
    before = amp.state_dict()

    def interrupted():
        with amp.scale_loss(run.loss(), run.optimizer) as scaled:
            if after_backward:
                scaled.backward()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupted()
    expected = true_grads(0, 1) if after_backward else true_grads(0)
    assert_equal([grad.float() for grad in run.grads()], expected)
    assert amp.state_dict() == before


@o1_and_o2
@pytest.mark.parametrize("discard", [False, True])
def test_overflow_before_an_exception_counts_unless_it_is_discarded(level, discard):
    run = Run(level)

    def interrupted():
        with amp.scale_loss(run.loss(BIG), run.optimizer) as scaled:
            scaled.backward()
            raise MemoryError

    with pytest.raises(MemoryError):
        interrupted()
    if discard:
        run.optimizer.zero_grad()
        run.backward()
    assert run.step()["applied"] == discard


@o1_and_o2
def test_delay_overflow_check_unscales_and_does_nothing_else(level):
    run = Run(level)
    run.backward(delay_overflow_check=True)
    assert_equal(run.grads(), true_grads(0))
    run.backward(BIG, delay_overflow_check=True)
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 65536.0, "unskipped": 0}
    assert run.step()["applied"]


@o1_and_o2
def test_step_after_a_delayed_pass_unscales_first(level):
    run = Run(level)
    run.backward(delay_unscale=True)
    run.optimizer.step()
    reference = Run(level)
    reference.train(OK)
    assert_equal(run.masters(), reference.masters())


@o1_and_o2
def test_step_inside_the_block_unscales_first(level):
    run = Run(level)
    with amp.scale_loss(run.loss(), run.optimizer) as scaled:
        scaled.backward()
        run.optimizer.step()
    reference = Run(level)
    reference.train(OK)
    assert_equal(run.masters(), reference.masters())


@o1_and_o2
def test_nested_blocks(level):
    run = Run(level)
    with amp.scale_loss(run.loss(), run.optimizer) as outer:
        run.backward()
        outer.backward()
    assert_equal(run.grads(), true_grads(0, 1))


@o1_and_o2
def test_overflow_still_skips_after_zero_grad_and_value_clipping(level):
    run = Run(level)
    run.backward(BIG)
    nn.utils.clip_grad_value_(run.masters(), 1.0)
    run.optimizer.zero_grad()
    run.backward()
    assert not run.step()["applied"]
    assert run.train(OK)[0]["applied"]


def test_half_gradients_may_add_up_to_more_than_fits_when_scaled():
    run = Run("O3", loss_scale=2.0**15)
    for _ in range(4):
        backward(run.model.bias.float().sum(), run.optimizer)
    assert run.model.bias.grad.tolist() == [4, 4]


def test_pass_that_reaches_no_parameter():
    run = Run("O1")
    backward(grid(2).requires_grad_().sum(), run.optimizer)
    assert run.step()["scalers"] == [[65536.0, 1]]


def test_complex_and_double_parameters():
    model = nn.ParameterList([torch.ones(2, dtype=d) for d in (torch.complex64, torch.float64)])
    run = Run("O1", model)
    for _ in range(2):
        backward(model[0].real.sum() + model[1].sum(), run.optimizer)
    assert [grad.tolist() for grad in run.grads()] == [[2, 2], [2, 2]]
    backward(model[0].imag.sum() * INF, run.optimizer)
    assert run.optimizer._amp_stash.already_patched


@pytest.mark.filterwarnings("ignore:amp has skipped")
def test_scale_never_reaches_zero():
    run = Run("O1")
    run.train(*[NAN] * 200)
    assert scale() == 2.0**-24
    run.train(OK)
    assert run.model.weight.isfinite().all()


def stall_warnings(step, count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(count):
            step()
    return caught


@o1_and_o2
def test_stall_warns_once_about_a_non_finite_loss(level):
    run = Run(level)
    assert stall_warnings(lambda: run.train(NAN), PATIENCE - 1) == []
    [warning] = stall_warnings(lambda: run.train(NAN), 2 * PATIENCE)
    assert "loss itself is not finite" in str(warning.message)
    assert warning.filename.endswith("scenarios.py")


@o1_and_o2
def test_stall_names_the_first_gradient_to_overflow(level):
    class RootOfZero(nn.Module):
        def forward(self, x):
            return x + (x * 0).sqrt()

    layers = [nn.Linear(3, 3), nn.Linear(3, 3, bias=False), RootOfZero(), nn.Linear(3, 2)]
    run = Run(level, nn.Sequential(*layers))

    def step():
        run.optimizer.zero_grad()
        run.backward()
        nn.utils.clip_grad_norm_(run.masters(), 1.0)  # Spreads NaN to every gradient.
        run.optimizer.step()

    [warning] = stall_warnings(step, PATIENCE)
    assert "The loss is finite" in str(warning.message)
    assert "'1.weight'" in str(warning.message)


def test_scattered_skips_do_not_warn():
    run = Run("O1")
    assert stall_warnings(lambda: run.train(*[NAN] * (PATIENCE - 1), OK), 2) == []


def test_optimizer_made_after_initialize_is_adopted_at_o1():
    model = amp.initialize(linear())
    optimizer = sgd(model)
    backward(score(model(batch(0))) * BIG, optimizer)
    optimizer.step()
    assert_equal(model.parameters(), linear().parameters())


def test_misuse_says_what_to_do():
    run = Run("O2")
    with pytest.raises(RuntimeError, match=r"did not go through amp\.initialize"):
        backward(run.loss(), sgd(run.model))
    with pytest.raises(TypeError, match="not Linear"):
        backward(run.loss(), run.model)
    with pytest.raises(IndexError, match="larger num_losses"):
        run.backward(loss_id=1)


def test_with_no_optimizer_the_loss_is_scaled_and_the_pass_counts():
    run = Run("O1", max_loss_scale=64)
    inputs = batch(0).requires_grad_()
    loss = score(run.model(inputs))
    (plain,) = torch.autograd.grad(loss, inputs, retain_graph=True)
    backward(loss, [])
    assert_equal([inputs.grad], [64 * plain])
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 64, "unskipped": 1}


@o1_and_o2
@pytest.mark.parametrize("is_cleared", [False, True])
def test_the_norm_shows_an_earlier_overflow_until_the_gradients_are_cleared(level, is_cleared):
    run = Run(level)
    run.backward(BIG)
    if is_cleared:
        run.optimizer.zero_grad(set_to_none=False)
    run.backward(OK)
    run.backward(OK)
    assert nn.utils.clip_grad_norm_(run.masters(), 1.0).isfinite() == is_cleared
    assert scale() == 2**15
