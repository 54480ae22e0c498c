"""Faults that the losses and gradients of ordinary steps would not show, and near misses."""

import pytest
import torch

from codemods.verify import report
from tests.verify import forks
from tests.verify.scripts import (
    APEX,
    EARLY_OVERFLOWS,
    FP32,
    NATIVE,
    ON_CUDA,
    edited,
    line_of,
    verify,
)

ZERO = "        optimizer.zero_grad()\n"
STEP = "        scaler.step(optimizer)\n"
FINITE = "all(p.grad.isfinite().all() for p in model.parameters())"


def setup(code):
    return ("WEIGHT, SPIKE =", f"{code}\nWEIGHT, SPIKE =")


@pytest.mark.parametrize(
    ("edit", "quantity"),
    [
        ((STEP, "        optimizer.step()\n"), "skipped steps"),
        ((ZERO, f"        if {FINITE}:\n    {ZERO}"), "skipped steps"),
        (("scaler.update()", "scaler.update(65536.0)"), "loss scale"),
        ((ZERO, f"{ZERO}    if index == 9:\n        scaler.update(65536.0)\n"), "loss scale"),
        (("if index % 2:", f"if index % 2 and ({FINITE} or optimizer.zero_grad()):"), "loss scale"),
    ],
)
def test_an_overflow_that_is_mishandled(edit, quantity):
    result = verify(APEX, edited(NATIVE, edit))

    assert (result.verdict, result.difference.quantity) == ("different", quantity)


@pytest.mark.parametrize("both", [[], [EARLY_OVERFLOWS]])
def test_a_script_may_skip_the_step_itself(both):
    guarded = edited(NATIVE, (STEP, "        if norm.isfinite():\n            optimizer.step()\n"))

    assert verify(APEX, guarded, both, steps=12).verdict == "same"


def test_a_run_that_never_applies_a_step_is_not_excused_by_a_gentler_scale():
    hook = "(out := model(x)).register_hook(lambda g: g * 1e4 / 1e4) and out"

    result = verify(APEX, edited(NATIVE, ("model(x)", hook)))

    assert (result.verdict, len(result.runs)) == ("different", 2)
    assert "keep overflowing" in result.difference.detail


def test_no_overflow_is_forced_on_code_that_never_survived_one():
    result = verify(APEX, NATIVE, [(", 1.0)", ", 1.0, error_if_nonfinite=True)")])

    assert result.verdict == "same"
    assert "does not survive an overflow" in result.notes[0]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_each_of_two_optimizers_overflows_once(level):
    two = [
        ("model.parameters(), lr", "model[0].parameters(), lr"),
        setup("other = torch.optim.SGD(model[1:].parameters(), 0.1)"),
        (ZERO, "        model.zero_grad(); other.zero_grad(); optimizer.zero_grad()\n"),
        ("norm = ", "# "),
    ]
    before = edited(
        APEX,
        ("model, optimizer = amp.initialize(model, optimizer", "amp.initialize(model, both"),
        ("from apex", "both = [optimizer, other]\nfrom apex"),
        ("loss, optimizer)", "loss, both)"),
        ("optimizer.step()", "optimizer.step(); other.step()"),
        ("O1", level),
    )
    right = edited(NATIVE, ("step(optimizer)", "step(optimizer); scaler.step(other)"))
    wrong = edited(right, ("scaler.step(other)", "scaler.unscale_(other); other.step()"))

    result = verify(before, right, two)

    assert result.verdict == "same"
    assert [n for n, step in enumerate(result.runs["before"].steps) if not step.update] == [2, 3]
    assert verify(before, wrong, two).difference.step == 4


@pytest.mark.parametrize(
    ("kind", "detail"),
    [("CosineAnnealingLR", "lr of group 0 is 0.0999999"), ("StepLR", "the scheduler's count")],
)
def test_a_slow_schedule_that_runs_twice_as_fast(kind, detail):
    schedule = setup(f"schedule = torch.optim.lr_scheduler.{kind}(optimizer, 10**5)")
    once = (ZERO, f"{ZERO}        schedule.step()\n")

    result = verify(APEX, edited(NATIVE, once), [schedule, once])

    assert result.difference.detail.startswith(detail)


def test_a_clip_that_these_steps_never_reach():
    before, after = (edited(script, (", 1.0)", ", 1e3)")) for script in (APEX, NATIVE))
    scaled = [("scaler.unscale_(optimizer)", "pass"), ("1e3)", "1e3 * scaler.get_scale())")]

    dropped = verify(before, edited(after, ("norm = ", "# ")), steps=3).difference

    assert (dropped.quantity, dropped.detail) == ("clipping", "norm 1000 before, none after")
    assert verify(before, edited(after, *scaled), steps=3).verdict == "same"


@pytest.mark.parametrize(
    ("code", "quantity", "module"),
    [
        ("mean[0].weight.data.lerp_(model[0].weight.data, 1e-3)", "weights", "Sequential#2.0"),
        ("model[0].weight.data.mul_(1 - 1e-3)", "changes to the weights between steps", None),
        ("model.count += int(1e-3 * 1000)", "counters", "Sequential"),
    ],
)
def test_state_that_no_optimizer_holds(code, quantity, module):
    state = "model.register_buffer('count', torch.tensor(0)); mean = copy.deepcopy(model)"
    before, after = (edited(each, (ZERO, f"{ZERO}        {code}\n")) for each in (APEX, NATIVE))
    both = [setup(f"import copy; {state}")]

    found = verify(before, edited(after, ("1e-3", "2e-3")), both).difference

    assert (found.quantity, found.module) == (quantity, module)
    assert verify(before, after, both).verdict == "same"


@pytest.mark.parametrize(
    ("old", "new", "detail"),
    [
        ("out.float().mean()", "out.mean()", "the loss is float32 before, float16 after"),
        ("out.float().mean()", "out.mean().float()", "the loss is float32 before, float16 after"),
        ("out.float().sum(1).mean()", "out.sum(1).float().mean()", "sum is float32 before"),
        ("out.float().exp().mean()", "out.exp().float().mean()", "exp is float32 before"),
    ],
)
def test_an_operation_that_has_become_float16(old, new, detail):
    loss = "        loss = WEIGHT * nn.functional.cross_entropy(model(x), y)\n"
    before, after = (
        edited(NATIVE, (loss, f"        out = model(x)\n    loss = {each}\n"))
        for each in (old, new)
    )

    found = verify(before, after, steps=2).difference

    assert (found.quantity, found.line) == ("dtype", line_of(after, "loss = "))
    assert found.detail.replace("mean is", "the loss is").startswith(detail)


def test_a_loss_that_has_become_inf():
    wrong = edited(NATIVE, ("model(x), y)", "model(x), y) + (index == 4 and torch.inf)"))

    found = verify(APEX, wrong).difference

    assert (found.step, found.quantity) == (3, "loss")


def test_gradients_of_the_right_size_that_point_elsewhere():
    flip = "        for p in model.parameters():\n            p.grad = p.grad.flip(0)\n"

    found = verify(APEX, edited(NATIVE, (STEP, flip + STEP))).difference

    assert (found.step, found.quantity) == (1, "gradients")


def test_an_update_of_the_right_size_that_points_elsewhere():
    plain = (
        "class Plain(torch.optim.Optimizer):\n"
        "    def step(self):\n"
        "        for p in self.param_groups[0]['params']:\n"
        "            p.data -= 0.1 * p.grad\n"
        "optimizer = Plain(model.parameters(), {})"
    )
    before, after = (edited(script, setup(plain)) for script in (APEX, NATIVE))

    found = verify(before, edited(after, ("-= 0.1", "+= 0.1")), steps=4).difference

    assert (found.step, found.quantity) == (1, "update")


def test_a_model_with_no_modules_of_its_own():
    bare = [
        setup("model = nn.ParameterList([torch.randn(8, 4)])"),
        setup("optimizer = torch.optim.SGD(model.parameters(), 0.1)"),
        ("model(x)", "x @ model[0]"),
    ]
    no_autocast = edited(NATIVE, ("torch.float16)", "enabled=False)"))

    assert verify(APEX, NATIVE, bare, steps=3).verdict == "same"
    assert verify(APEX, no_autocast, bare, steps=3).difference.quantity == "dtype"


RESNET = """model = nn.Sequential(
    nn.Unflatten(1, (2, 2, 2)), nn.Conv2d(2, 8, 1), *(Block() for _ in range(4)),
    nn.Flatten(), nn.Linear(32, 4),
)
optimizer = """
BLOCK = """class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())

    def forward(self, x):
        return super().forward(x) + x
"""


def test_training_that_amplifies_rounding_is_compared_with_pinned_weights():
    both = [("optimizer = ", BLOCK + RESNET), ("norm = ", "# ")]
    wrong = edited(NATIVE, ("scale(loss)", "scale(1.02 * loss)"))

    result = verify(FP32, NATIVE, both, steps=12, adds_amp=True)

    assert (result.verdict, list(result.runs)[2:]) == ("same", ["before, pinned", "after, pinned"])
    assert f"at step {result.gap.where.step}." in " ".join(report.as_text(result))
    assert verify(FP32, wrong, both, steps=3, adds_amp=True).difference.quantity == "loss"


def test_changes_that_never_ran_are_named():
    unused = "def evaluate():\n    # Not today.\n    x = {0}\n    return {0}\n\n\n"
    before, after = (
        {"train.py": (unused.format(n) + script).encode(), "tune.py": b"%d" % n, "a.txt": b"%d" % n}
        for n, script in enumerate([APEX, NATIVE])
    )

    result = forks.verify(before, after, steps=3)

    assert (result.verdict, result.missed) == ("same", ["a.txt", "train.py:3-4", "tune.py"])
    assert "  train.py:3-4" in report.as_text(result)


def test_code_that_is_compared_with_itself_cannot_tell():
    result = verify(NATIVE, f"# A comment.\n{NATIVE}def unused():\n    pass\n", steps=3)

    assert "compared with itself" in result.reason


@pytest.mark.parametrize(("both", "expected"), [(ON_CUDA, "same"), ([], "different")])
def test_casts_for_cuda_are_right_only_for_a_script_that_uses_it(both, expected):
    if torch.cuda.is_available():
        pytest.skip("CUDA does not survive a fork")
    after = edited(NATIVE, ('"cpu"', '"cuda"'))

    result = verify(APEX, after, both, steps=3, is_for_cuda=True)

    assert result.verdict == expected
    assert ("no GPU here" if both else "--device-type cpu") in result.notes[0]
