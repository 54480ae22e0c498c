"""What verify says of right and wrong migrations, each of which is really trained."""

import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import codemods
from codemods.cli import main
from codemods.verify import report
from tests.verify import forks
from tests.verify.scripts import (
    APEX,
    EARLY_OVERFLOWS,
    FP32,
    GENERAL,
    NATIVE,
    SPIKE,
    edited,
    line_of,
    verify,
)

O2 = ('"O1"', '"O2"')
ADAM = ("SGD(model.parameters(), lr=0.1, momentum=0.5)", "Adam(model.parameters(), lr=0.01)")
STATIC = ("loss_scale=None", "loss_scale=128.0")
UNSCALED = ("loss_scale=None", "loss_scale=1.0")
ADDED = Path(codemods.__file__).parent / "migration/native/added/mixed_precision.py"
NO_SCALER = ('GradScaler("cpu")', 'GradScaler("cpu", enabled=False)')
NO_AUTOCAST = ("torch.float16)", "torch.float16, enabled=False)")


def migrated(script, folder, *options):
    (folder / "train.py").write_text(script)
    CliRunner().invoke(main, ["--device-type", "cpu", *options, str(folder)])
    return (folder / "train.py").read_text()


def test_a_right_migration_is_the_same_and_an_endless_run_stops():
    result = verify(APEX, NATIVE, [SPIKE], steps=6)

    assert result.verdict == "same"
    assert list(result.runs) == ["before", "after"]
    for run in json.loads(report.as_json(result))["runs"].values():
        assert [step["skipped"] for step in run["steps"]] == [False, True, True] + [False] * 3
        assert [step["forced_overflow"] for step in run["steps"]] == [False, True] + [False] * 4
        assert run["peak_memory_bytes"] > 0 < run["seconds_per_step"]
        first, *_, last = run["steps"]
        assert (first["loss_scales"], last["loss_scales"]) == ([65536] * 2, [16384] * 2)
        assert first["losses"] == pytest.approx([1.4, 1.4], abs=0.4)
        assert first["update_norm"] == pytest.approx(0.1 * first["gradient_norm"], rel=1e-4)
        assert first["dtypes"] == {"Sequential.0": ["float16"], "Sequential.4": ["float16"]}


def test_kernels_are_deterministic_whatever_the_script_chose():
    setup = (
        "torch.backends.cudnn.benchmark = True\n"
        "torch.use_deterministic_algorithms(False)\n"
        "def check(*_):\n"
        "    assert torch.are_deterministic_algorithms_enabled()\n"
        "    assert not torch.backends.cudnn.benchmark\n"
        "    assert not torch.utils.deterministic.fill_uninitialized_memory\n"
        "model.register_forward_hook(check)\n"
        "optimizer = "
    )
    both = [("\noptimizer = ", f"\n{setup}")]
    assert verify(APEX, NATIVE, both, steps=2).verdict == "same"


@pytest.mark.parametrize("tool", ["script", "symbolic_trace"])
def test_a_model_with_dropout_can_be_scripted_and_traced(tool):
    setup = (
        "from torch.fx import symbolic_trace\n"
        "from torch.jit import script\n"
        "def drop(x):\n"
        "    return nn.functional.dropout(x, 1.0)\n"
        f"assert not {tool}(drop)(torch.ones(2)).any()\n"
        f"{tool}(model)\n"
        "optimizer = "
    )
    both = [("\noptimizer = ", f"\n{setup}")]
    assert verify(APEX, NATIVE, both, steps=2).verdict == "same"


@pytest.mark.parametrize("seed", range(3))
def test_o2_becoming_autocast_is_rounding(seed):
    assert verify(edited(APEX, O2), NATIVE, [ADAM], steps=20, seed=seed).verdict == "same"


def test_a_change_of_level_is_compared_unless_it_is_accepted():
    model = (
        "class Model(nn.Sequential):\n"
        "    def forward(self, x):\n"
        "        one = 1e3 * (self[1].bias.new_tensor(1.001) - 1)\n"  # 0.977 in float16.
        "        return one * super().forward(x).float()\n\n\n"
        "model = Model("
    )
    both = [("model = nn.Sequential(", model)]

    strict = verify(edited(APEX, O2), NATIVE, both)
    accepted = verify(edited(APEX, O2), NATIVE, both, accepts_o1=True)

    assert (strict.verdict, accepted.verdict) == ("different", "same")
    assert "add --opt-level O1" in strict.notes[0]
    assert "the change of level was not" in accepted.notes[0]


def test_a_gradient_edit_that_o2_ignored_is_not_rounding():
    edit = "model[4].bias.grad is None or model[4].bias.grad.mul_(0.8); "
    before = edited(APEX, O2, ("optimizer.step(", f"{edit}optimizer.step("))
    after = edited(NATIVE, ("scaler.step(", f"{edit}scaler.step("))

    result = verify(before, after)

    assert (result.difference.step, result.difference.module) == (1, "Sequential.4.bias")


@pytest.mark.parametrize("overflows", [SPIKE, EARLY_OVERFLOWS, STATIC, UNSCALED])
def test_the_added_module_which_skips_from_inside(overflows):
    module = ADDED.read_text()
    never_skips = edited(module, ("if new_scale < scale:", "if False:"))
    before, after = (edited(script, overflows) for script in (APEX, GENERAL))

    def verify_with(text):
        project = {"train.py": after.encode(), "mixed_precision.py": text.encode()}
        return forks.verify({"train.py": before.encode()}, project)

    result = verify_with(module)

    assert (result.verdict, len(result.runs)) == ("same", 4 if overflows is EARLY_OVERFLOWS else 2)
    assert any(step.update is None for step in result.runs["after"].steps)
    assert verify_with(never_skips).difference.line == line_of(after, "optimizer.step")


def test_another_run_of_early_overflows_is_not_a_difference():
    result = verify(APEX, NATIVE, [EARLY_OVERFLOWS])

    assert result.verdict == "same"
    assert "overflowed at different steps" in result.notes[0]


def test_early_overflows_do_not_hide_a_fault():
    wrong = edited(NATIVE, ("parameters(), 1.0)", "parameters(), 1.04)"))

    assert verify(APEX, wrong, [EARLY_OVERFLOWS]).difference.quantity == "gradients"


def test_a_fused_optimizer_is_measured_unscaled_and_its_skips_are_seen():
    fused = edited(NATIVE, ADAM, ("lr=0.01", "lr=0.01, fused=True"))
    unclipped = [("scaler.unscale_(optimizer)", "pass"), ("norm = ", "# ")]

    result = verify(edited(NATIVE, ADAM), fused, [SPIKE, *unclipped])

    assert result.verdict == "same"
    assert result.runs["after"].steps[2].update is None


def test_fp16_optimizer_is_measured_unscaled():
    before = edited(
        APEX,
        ("from apex import amp", "from apex.fp16_utils import FP16_Optimizer"),
        (
            'model, optimizer = amp.initialize(model, optimizer, opt_level="O1", loss_scale=None)',
            "model.half()\noptimizer = FP16_Optimizer(optimizer, static_loss_scale=128)",
        ),
        ("model(x)", "model(x.half()).float()"),
        (
            "with amp.scale_loss(loss, optimizer) as scaled:\n        scaled.backward()",
            "optimizer.backward(loss)",
        ),
        ("nn.utils.clip_grad_norm_(amp.master_params(optimizer), ", "optimizer.clip_master_grads("),
    )

    assert verify(before, NATIVE).verdict == "same"


def test_activation_checkpointing_adds_no_passes():
    call = "torch.utils.checkpoint.checkpoint(model, x.requires_grad_(), use_reentrant=True)"
    edits = [("model(x)", call), ("import torch\n", "import torch.utils.checkpoint\n")]

    result = verify(APEX, NATIVE, edits)

    assert result.verdict == "same"
    assert {len(step.passes) for step in result.runs["after"].steps} == {2}


@pytest.mark.parametrize(
    ("edit", "step", "quantity", "module", "line"),
    [
        (("scaler.unscale_(optimizer)", "pass"), 1, "gradients", None, "scaler.step"),
        (NO_AUTOCAST, 1, "dtype", "Sequential.0", "loss = "),
        (("torch.float16)", "torch.bfloat16)"), 1, "dtype", "Sequential.0", "loss = "),
        (("torch.float16)", "torch.float16, index != 6)"), 4, "dtype", "Sequential.0", "loss = "),
        (NO_SCALER, 1, "loss scale", None, "scaler.scale"),
        (("lr=0.1", "lr=0.105"), 1, "optimizer's settings", None, "scaler.step"),
        (("WEIGHT * ", "0.5 * "), 1, "loss", None, "scaler.scale"),
        (
            ("scaler.step(", "model[4].bias.grad *= 0.8; scaler.step("),
            1,
            "gradients",
            "Sequential.4.bias",
            "scaler.step",
        ),
    ],
)
def test_a_fault_is_found_and_placed(edit, step, quantity, module, line):
    wrong = edited(NATIVE, edit)

    result = verify(APEX, wrong)

    found = result.difference
    assert (result.verdict, found.step, found.quantity) == ("different", step, quantity)
    assert (found.module, found.line) == (module, line_of(wrong, line))


def test_a_crash_after_the_change_is_a_difference_and_shows_the_output():
    result = verify(APEX, edited(NATIVE, ("scaler.update()", "pass")))

    assert (result.verdict, result.difference.step) == ("different", 2)
    assert "unscale_()" in "\n".join(report.as_text(result))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_mixed_precision_may_be_added_only_on_purpose(tmp_path, dtype):
    after = migrated(FP32, tmp_path, "--add-amp", "--dtype", dtype)

    result = verify(FP32, after, [EARLY_OVERFLOWS], adds_amp=True)

    assert (result.verdict, result.runs["after"].dtypes()) == ("same", {dtype})
    assert verify(FP32, after).difference.quantity == "dtype"


def test_a_fault_in_added_mixed_precision_is_found():
    wrong = edited(NATIVE, ("float16", "bfloat16"), ("scaler.unscale_(optimizer)", "pass"))

    assert verify(FP32, wrong, adds_amp=True).difference.quantity == "gradients"


def test_a_command_that_leaves_mixed_precision_off_cannot_tell():
    result = verify(edited(APEX, ('"O1"', '"O0"')), FP32)

    assert result.reason.startswith("Neither run trained in mixed precision")


def test_adam_on_a_gradient_that_is_all_rounding_is_no_difference():
    cancels_the_bias = ("LayerNorm", "BatchNorm1d")

    assert verify(FP32, NATIVE, [ADAM, cancels_the_bias], adds_amp=True).verdict == "same"


def test_a_sparse_gradient_is_measured():
    lookup = [
        ("nn.Linear(8, 32)", "nn.EmbeddingBag(2, 32, sparse=True)"),
        ("model(x)", "model((x > 0).long())"),
        ("norm = ", "# "),
        (", momentum=0.5", ""),
    ]

    assert verify(APEX, NATIVE, lookup).verdict == "same"


def test_evaluation_in_another_dtype_is_a_note():
    evaluate = ("optimizer.zero_grad()", "optimizer.zero_grad(); torch.no_grad()(model)(x)")

    result = verify(APEX, NATIVE, [evaluate])

    assert result.verdict == "same"
    assert "ran in float16 before and run in float32 after" in result.notes[0]


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (("model = nn", "torch.seed()\nmodel = nn"), "start from different weights"),
        (("    x = torch", "    torch.seed()\n    x = torch"), "given different data"),
        (("lr=0.1", "lr=0.0"), "None of the 8 steps changed the weights"),
        (("in itertools.count()", "in range(1)"), "no optimizer step recorded"),
        (("model = nn", "1 / 0\nmodel = nn"), "'before' failed, with exit status 1"),
    ],
)
def test_cannot_tell(edit, cause):
    result = verify(APEX, NATIVE, [edit])

    assert result.verdict == "cannot tell"
    assert cause in result.reason
