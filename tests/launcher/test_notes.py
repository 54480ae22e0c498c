"""Each error is provoked for real, so that a change in torch's wording fails here."""

import re
import shlex

import pytest
import torch
from click.testing import CliRunner

from amp_shim.launcher import notes
from codemods import cli
from codemods.rules import all_rules

PRELUDE = """
import torch
from torch import nn
weight = nn.Parameter(torch.ones(2))
hidden = weight * 2
optimizer = torch.optim.SGD([weight])
scaler = torch.amp.GradScaler("cpu")
scaler.scale(weight.sum()).backward()
"""
FUNCTION = """
class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
Same.apply(hidden).relu_()
"""
BCE = """
with torch._subclasses.FakeTensorMode():
    x = torch.empty(1, device="cuda")
    torch.set_autocast_enabled("cuda", True)
    try:
        nn.functional.binary_cross_entropy(x, x)
    finally:
        torch.set_autocast_enabled("cuda", False)
"""
CRASHES = [
    ("VIEW001", "hidden.split(1)[0].relu_()"),
    ("VIEW002,VIEW006", "a, b = hidden.chunk(2); hidden.relu_(); a + 1"),
    ("VIEW003", FUNCTION),
    ("VIEW004", "with torch.no_grad(): row = hidden[:1]\nrow += weight[0]"),
    ("VIEW005", "weight[:1] += 1"),
    ("TORCH001", "from torch._six import inf"),
    ("TORCH001", "from torch._utils import _accumulate"),
    ("TORCH001", "torch.rfft"),
    ("TORCH001", "torch.symeig(torch.eye(2))"),
    ("TORCH003", "hidden.cuda(0, async=True)"),
    ("TORCH003", "hidden.cuda(0,\n    async=True)"),
    ("TORCH005", "torch.cuda.amp.initialize"),
    ("TORCH006", "torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, verbose=True)"),
    ("TORCH006", "torch.stft(torch.ones(8), 4, window=torch.ones(4))"),
    ("APEX005", "import fused_adam_cuda"),
    ("AMP004", "scaler.step(optimizer); scaler.step(optimizer)"),
    ("AMP007", BCE),
    ("AMP008", "hidden.half().masked_fill(hidden > 0, -1e9)"),
    ("AMP004,AMP010", "scaler.unscale_(optimizer); scaler.unscale_(optimizer)"),
    ("AMP011", "nn.ParameterList([weight]).half(); scaler.step(optimizer)"),
    ("AMP012", "hidden[hidden > 0] = hidden.half()"),
]


@pytest.fixture
def note_for(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AMP_SHIM_COMMAND", "python 'my train.py'")

    def note_for(code):
        script = tmp_path / "train.py"
        script.write_text(PRELUDE + code)
        try:
            exec(compile(script.read_text(), script, "exec"), {})
        except Exception as error:
            return notes.explain(error)
        pytest.fail("The code ran.")

    return note_for


@pytest.mark.skipif(torch.__version__ < "2.7", reason="some of these still ran")
@pytest.mark.parametrize(("rules", "code"), CRASHES)
def test_the_note_names_the_rule_and_the_line_and_its_command_leads_on(note_for, rules, code):
    note = note_for(code)
    assert re.search(rf"See {rules.replace(',', ' and ')} at \S+train.py:\d+\.", note)
    arguments = shlex.split(note.splitlines()[-1])[1:]
    printed = CliRunner().invoke(cli.main, arguments).output
    assert any(rule in printed for rule in rules.split(","))
    assert "no findings" not in printed


@pytest.mark.skipif(torch.__version__ < "2.6", reason="the load still ran")
@pytest.mark.parametrize("argument", ["", ", weights_only=True"])
def test_a_refused_checkpoint_gets_its_line_its_class_and_the_next_command(note_for, argument):
    code = (
        f"import argparse; torch.save(argparse.Namespace(), 'c.pt')\ntorch.load('c.pt'{argument})"
    )
    note = note_for(code)
    line = (PRELUDE + code).count("\n") + 1
    assert f"train.py:{line} refused argparse.Namespace in c.pt." in note
    again = "\n    TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 amp-shim python 'my train.py'"
    assert note.endswith("there." if argument else again)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(
    "code",
    [
        "torch.cuda.set_device(0)",
        "hidden.cuda()",
        "torch.ones(1, device='cuda')",
        "torch.cuda.FloatTensor(1)",
        "torch.cuda.Stream()",
        "torch.Generator('cuda').seed()",
        "torch.save(weight, 'w.pt'); torch.load('w.pt', 'cuda')",
    ],
)
def test_a_call_of_cuda_without_a_gpu_leads_to_the_cpu_option(note_for, code):
    assert note_for(code).endswith("\n    amp-shim --cpu python 'my train.py'")


@pytest.mark.parametrize("code", ["import deform_conv_cuda", "import json._C"])
def test_on_the_cpu_a_compiled_kernel_is_named_as_the_cause(note_for, monkeypatch, code):
    assert note_for(code) is None
    monkeypatch.setenv("AMP_SHIM_CPU", "1")
    assert "--cpu cannot run it" in note_for(code)


def test_every_note_is_tested_and_names_rules_that_exist():
    named = {rules for _, rules, _ in notes.KNOWN_ERRORS}
    assert named == {rules for rules, _ in CRASHES}
    assert {code for rules in named for code in rules.split(",")} - all_rules().keys() == set()


@pytest.mark.parametrize(
    "code",
    [
        "weight += 1",
        "import torchvison",
        "hidden.rfft",
        "print 'async'",
        "{}['Half']",
        "1 / 0",
        "torch.zeors",
    ],
)
def test_other_errors_get_no_note(note_for, code):
    assert note_for(code) is None


def test_the_note_follows_the_scripts_own_handler_and_names_the_file_at_fault(project):
    project.write(
        {
            "my model/layers.py": """
                import torch

                def forward():
                    first, _ = torch.ones(2, requires_grad=True).clone().split(1)
                    torch.nn.functional.relu(first, inplace=True)
            """,
            "my model/train.py": """
                import sys, layers

                sys.excepthook = lambda kind, error, frames: print(error, file=sys.stderr)
                layers.forward()
            """,
        }
    )
    result = project.hooked("my model/train.py")
    assert result.returncode == 1
    before, note = result.stderr.split("amp_shim: ")
    assert "is a view and is being modified inplace" in before
    assert note.endswith(f"amp-migrate --select VIEW001 '{project.folder}/my model/layers.py'\n")


@pytest.mark.parametrize("script", ["data.py", "train.py"])
def test_a_program_that_dies_before_it_imports_torch(project, script):
    project.write({"data.py": "x = x.cuda(async=True)", "train.py": "import data"})
    result = project.hooked(script)
    assert result.stderr.endswith(f"amp-migrate --select TORCH003 {project.folder}/data.py\n")
