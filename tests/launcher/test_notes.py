"""Each error is provoked for real, so that a change in torch's wording fails here."""

import pytest
import torch

from amp_shim.launcher import notes
from codemods.rules import all_rules

PRELUDE = """
import argparse, io, torch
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
    ("TORCH004", "f = io.BytesIO(); torch.save(argparse.Namespace(), f); f.seek(0); torch.load(f)"),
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


def note_for(code):
    names = {}
    exec(PRELUDE, names)
    try:
        exec(code, names)
    except Exception as error:
        return notes.explain(error)
    pytest.fail("The code ran.")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="some of these still ran")
@pytest.mark.parametrize(("rules", "code"), CRASHES)
def test_the_note_names_the_rule_and_the_command(rules, code):
    note = note_for(code)
    assert f"See {rules.replace(',', ' and ')}." in note
    assert f" --select {rules} " in note.splitlines()[-1]


def test_every_note_is_tested_and_names_rules_that_exist():
    named = {rules for _, rules, _, _ in notes.KNOWN_ERRORS}
    assert named == {rules for rules, _ in CRASHES}
    assert {code for rules in named for code in rules.split(",")} - all_rules().keys() == set()


@pytest.mark.parametrize(
    "code",
    ["weight += 1", "import torchvison", "hidden.rfft", "print 'async'", "{}['Half']", "1 / 0"],
)
def test_other_errors_get_no_note(code):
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
