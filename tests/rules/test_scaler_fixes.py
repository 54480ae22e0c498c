"""A fixed loop trains as it would with no scaler at all, and a doubtful one is left alone."""

import random
import textwrap

import pytest
import torch

from tests import harness

SCRIPT = """\
import torch
from torch.nn.utils import clip_grad_norm_

torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", enabled=ON)
for i, x in enumerate(torch.randn(6, 4, 3)):
    loss = (model(x) - 1).square().mean()
    penalty = model.weight.square().sum()
"""
BACKWARD = "scaler.scale(loss).backward()"
CLIP = "clip_grad_norm_(model.parameters(), 2.5)"
STEP = "scaler.step(optimizer)"
UPDATE = "scaler.update()"
ZERO = "optimizer.zero_grad()"

FIXED = {
    "clip": [BACKWARD, CLIP, STEP, UPDATE, ZERO],
    "clip under a test": [BACKWARD, "if i > 1:", f"    norm = {CLIP}", STEP, UPDATE, ZERO],
    "clip with accumulation": [BACKWARD, "if i % 2:"]
    + [f"    {line}" for line in (CLIP, STEP, UPDATE, ZERO)],
    "plain step": [BACKWARD, "optimizer.step()", ZERO],
    "plain step with an update": [BACKWARD, "optimizer.step()", UPDATE, ZERO],
    "plain second loss": [BACKWARD, "(penalty / 2).backward()", STEP, UPDATE, ZERO],
    "nothing scaled": ["loss.backward()", STEP, UPDATE, ZERO],
    "no update": [BACKWARD, STEP, ZERO],
    "neither unscale nor update": [BACKWARD, CLIP, STEP, ZERO],
}
REPORTED = {
    "clip after every micro-batch": [BACKWARD, CLIP, "if i % 2:", f"    {STEP}", f"    {UPDATE}"],
    "step that may be skipped": [BACKWARD, f"n = {CLIP}", "if n > 9: continue", STEP, UPDATE],
    "clip in a loop": [BACKWARD, "for _ in groups:", f"    {CLIP}", STEP, UPDATE],
    "two optimizers": [BACKWARD, CLIP, STEP, "scaler.step(other)", UPDATE],
    "optimizer chosen later": [BACKWARD, CLIP, "optimizer = pick()", STEP, UPDATE],
    "clip before a plain step": [BACKWARD, CLIP, "optimizer.step()"],
    "plain loss with a read": [
        BACKWARD,
        "penalty.backward()",
        "f(x.grad)",
        STEP,
        UPDATE,
    ],
}


def script(lines):
    return SCRIPT + textwrap.indent("\n".join(lines), "    ") + "\n"


def migrate(root, text, **options):
    fixed = harness.fix(root, {"train.py": text}, "AMP", **options)
    return fixed.files["train.py"], fixed


def assert_only_reported(root, text, **options):
    after, result = migrate(root, text, **options)
    assert after == text
    assert result.remaining


def weights(text, *, on):
    namespace = {"ON": on}
    exec(text, namespace)
    return torch.nn.utils.parameters_to_vector(namespace["model"].parameters())


def trains_as_without_scaler(text, reference):
    try:
        return torch.allclose(weights(text, on=True), weights(reference, on=False), atol=1e-5)
    except (AssertionError, RuntimeError):
        return False


@pytest.mark.parametrize("name", FIXED)
def test_fix_restores_training(tmp_path, name):
    before = script(FIXED[name])
    after, result = migrate(tmp_path, before)
    assert not trains_as_without_scaler(before, before)
    assert trains_as_without_scaler(after, before)
    assert result.remaining == []


@pytest.mark.parametrize("name", REPORTED)
def test_doubtful_case_is_only_reported(tmp_path, name):
    assert_only_reported(tmp_path, script(REPORTED[name]))


@pytest.mark.parametrize("name", FIXED)
def test_to_shim_changes_no_native_code(tmp_path, name):
    assert_only_reported(tmp_path, script(FIXED[name]), to="shim")


@pytest.mark.parametrize("seed", range(60))
def test_random_loop_is_reported_exactly_if_it_trains_wrongly(tmp_path, seed):
    choose = random.Random(seed).choice
    backward = [
        choose([BACKWARD, BACKWARD, "loss.backward()"]),
        *choose([[], [], ["penalty.backward()"], ["scaler.scale(penalty).backward()"]]),
    ]
    step = choose([[STEP, UPDATE], [STEP, UPDATE], [STEP], ["optimizer.step()"]])
    # Before a plain step, a clip that always binds would hide the scale.
    clip = choose([[], [CLIP], ["scaler.unscale_(optimizer)", CLIP]]) if STEP in step else []
    update = [*clip, *step, ZERO]
    if clip[1:] and choose([True, False]):  # An unscale after each backward pass.
        backward, update = [*backward, update[0]], update[1:]
    before = script(backward + choose([update, ["if i % 2:", *(f"    {s}" for s in update)]]))
    is_right = trains_as_without_scaler(before, before)
    assert bool(harness.check(tmp_path, {"train.py": before}, "AMP")) != is_right, before
    after, result = migrate(tmp_path, before)
    assert result.remaining or trains_as_without_scaler(after, before), after
