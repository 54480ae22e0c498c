"""The module of the general form: what it does, where it goes, and how it is written."""

import subprocess
import sys

import pytest
import torch

from codemods.migration.native.added.mixed_precision import MixedPrecision
from tests import harness
from tests.migration import training

LOOP = """\
import torch
from apex import amp
{imports}

def fit():
    import toy
    net = toy.mlp()
    opt = torch.optim.SGD(net.parameters(), lr=0.3)
    net, opt = amp.initialize(net, opt, min_loss_scale=4)
    for x, y in toy.batches(3):
        loss = torch.nn.functional.mse_loss(net(x), y)
        {backward}
        opt.step()
        opt.zero_grad()
    toy.report(net)
"""
BACKWARD = "with amp.scale_loss(loss, opt) as scaled: scaled.backward()"
HELPER = f"from apex import amp\n\ndef backward(loss, opt):\n    {BACKWARD}\n"


def loop(imports="", backward=BACKWARD):
    return LOOP.format(imports=imports, backward=backward)


#: The files of a project, and where the module has to go.
LAYOUTS = {
    "script": ({"train.py": loop() + "fit()\n"}, "mixed_precision.py"),
    "script and package": (
        {
            "train.py": loop("from lib.steps import backward", "backward(loss, opt)") + "fit()\n",
            "lib/__init__.py": "",
            "lib/steps.py": HELPER,
        },
        "mixed_precision.py",
    ),
    "relative imports": (
        {
            "train.py": "from lib.loops.fit import fit\nfit()\n",
            "lib/__init__.py": "",
            "lib/loops/__init__.py": "",
            "lib/loops/fit.py": loop("from ..steps import backward", "backward(loss, opt)"),
            "lib/steps.py": HELPER,
        },
        "lib/mixed_precision.py",
    ),
    "module with the name of its package": (
        {
            "train.py": "import lib\nlib.fit()\n",
            "lib/__init__.py": "from lib.lib import fit\n",
            "lib/lib.py": loop(),
        },
        "lib/mixed_precision.py",
    ),
    "folder on the path": (
        {
            "train.py": "import sys\nsys.path.insert(0, 'src')\nimport loops\nloops.fit()\n",
            "src/loops.py": loop("from steps import backward", "backward(loss, opt)"),
            "src/steps.py": HELPER,
        },
        "src/mixed_precision.py",
    ),
    "module of that name": (
        {"train.py": loop() + "fit()\n", "mixed_precision.py": "FLAG = True\n"},
        "native_mixed_precision.py",
    ),
    "variable of that name": (
        {"train.py": loop("mixed_precision = True") + "fit()\nassert mixed_precision is True\n"},
        "mixed_precision.py",
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_file_can_import_it(tmp_path, layout):
    files, place = LAYOUTS[layout]
    fixed = training.migrate(tmp_path, files).files
    assert fixed.keys() - files.keys() == {place}
    reference = training.migrate(tmp_path, files, to="shim").files
    training.assert_trains_alike(training.run(tmp_path, fixed), training.run(tmp_path, reference))


def test_it_is_added_once(tmp_path):
    files = training.migrate(tmp_path, {"a.py": loop(), "b.py": loop()}).files
    assert files.keys() == {"a.py", "b.py", "mixed_precision.py"}
    files["mixed_precision.py"] += "# Edited by its owner.\n"
    later = training.migrate(tmp_path, {**files, "c.py": loop()}).files
    assert later == {**files, "c.py": files["a.py"]}


def test_text_from_standard_input_gets_it_inline(tmp_path):
    files = training.migrate(tmp_path, {"train.py": loop() + "fit()\n"}, may_add_files=False).files
    assert (list(files), training.form(files)) == (["train.py"], "general")
    assert set(training.run(tmp_path, files)["dtypes"].values()) == {"torch.float16"}


def test_the_patch_and_the_written_files_agree(tmp_path):
    def command(folder, *arguments):
        harness.write(folder, {"train.py": loop()})
        program = [sys.executable, "-c", "from codemods.cli import main; main()", *arguments, "."]
        return subprocess.run(program, cwd=folder, capture_output=True, text=True, check=False)

    written, patched = tmp_path / "written", tmp_path / "patched"
    assert "mixed_precision.py" in command(written).stdout
    patch = command(patched, "--diff").stdout
    assert not (patched / "mixed_precision.py").exists()
    subprocess.run(["git", "apply", "-"], cwd=patched, input=patch, text=True, check=True)
    for name in ("train.py", "mixed_precision.py"):
        assert (written / name).read_bytes() == (patched / name).read_bytes()


def weight_and_optimizer(**options):
    precision = MixedPrecision()
    precision.setup(device_type="cpu", **options)
    weight = torch.ones(2, requires_grad=True)
    return precision, weight, torch.optim.SGD([weight], lr=1)


def test_gradients_are_unscaled_after_every_pass_and_stay_in_place():
    precision, weight, optimizer = weight_and_optimizer()
    precision.backward(weight.sum(), optimizer)
    gradient = weight.grad
    (2 * weight.sum()).backward()
    precision.backward(4 * weight.sum(), [optimizer, optimizer])
    assert weight.grad is gradient
    assert gradient.tolist() == [7, 7]


def test_an_overflow_skips_one_step_and_lowers_the_scale_once():
    precision, weight, optimizer = weight_and_optimizer()
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 100)
    for factor in (torch.inf, 1, 1):
        precision.backward(factor * weight.sum(), optimizer)
    assert precision.get_scale() == 2**15
    for expected in (1, 0):
        optimizer.zero_grad()
        precision.backward(weight.sum(), optimizer)
        optimizer.step()
        assert weight.tolist() == [expected] * 2
    schedule.step()


@pytest.mark.parametrize(
    ("options", "start", "after_overflow"),
    [
        ({"max_loss_scale": 128}, 128, 64),
        ({"min_loss_scale": 2**16}, 2**16, 2**16),
        ({"loss_scale": "128"}, 128, 128),
        ({"loss_scale": "dynamic", "init_scale": 8}, 8, 4),
    ],
)
def test_the_scale_keeps_to_its_options(options, start, after_overflow):
    precision, weight, optimizer = weight_and_optimizer(**options)
    assert precision.get_scale() == start
    precision.backward(torch.inf * weight.sum(), optimizer)
    assert precision.get_scale() == after_overflow


def test_a_block_around_the_whole_loop_keeps_no_stale_weights():
    precision, _, _ = weight_and_optimizer(init_scale=1)
    layer, outputs = torch.nn.Linear(1, 1), set()
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
    with precision.autocast():
        for _ in range(3):
            out = layer(torch.ones(1, 1))
            precision.backward(out.sum(), optimizer)
            optimizer.step()
            outputs.add(out.item())
    assert len(outputs) == 3


def test_a_pass_that_fails_leaves_the_gradients_as_they_were():
    precision, weight, optimizer = weight_and_optimizer()
    precision.backward(weight.sum(), optimizer)
    with pytest.raises(RuntimeError, match="does not require grad"):
        precision.backward(torch.ones(()), optimizer)
    assert weight.grad.tolist() == [1, 1]


def test_it_reads_and_writes_the_checkpoints_of_apex():
    precision, _, _ = weight_and_optimizer(num_losses=2)
    state = {f"loss_scaler{i}": {"loss_scale": 8.0 * (i + 1), "unskipped": i} for i in range(2)}
    precision.load_state_dict(state)
    assert precision.state_dict() == state


def test_an_overflow_in_a_pass_that_raised_still_skips_the_step():
    precision, weight = MixedPrecision(), torch.ones(1, requires_grad=True)
    precision.setup(device_type="cpu")
    optimizer = torch.optim.SGD([weight], lr=1)

    def fail(_):
        raise RuntimeError("out of memory")

    weight.register_post_accumulate_grad_hook(fail)
    with pytest.raises(RuntimeError, match="out of memory"):
        precision.backward(weight.sum() * float("inf"), (optimizer,))
    optimizer.step()
    assert (weight.item(), precision.get_scale()) == (1, 32768)
