"""APEX004 to APEX006: what becomes of the rest of apex, and of the code around its imports."""

from pathlib import Path

import pytest

import amp_shim
from tests import harness

CASES = Path(__file__).parent / "cases"
CODES = ("APEX004", "APEX005")
NORM = "apex.normalization.FusedLayerNorm"
SYNC = "apex.parallel.SyncBatchNorm"

#: Code for which torch's counterpart could differ, and words of the reason.
NOT_TORCH = [
    ("apex.optimizers.FusedAdam(p)", "a gradient in every step"),
    ("apex.optimizers.FusedSGD(p, 1)", "set_to_none"),
    ("apex.parallel.DistributedDataParallel(net)(x).sum().backward()", "unfrozen"),
    ("apex.parallel.convert_syncbn_model(net)", "no layer is frozen"),
    ("apex.normalization.FusedRMSNorm(3)", "for FusedRMSNorm"),
    (f"{NORM}(3)\nisinstance(layer, torch.nn.LayerNorm)", "apart"),
    (f"from torch.nn import LayerNorm as Norm\n{NORM}(3)\nNO_DECAY = [Norm]", "apart"),
    (f"{NORM}(3)\ntype(layer).__name__ == 'LayerNorm'", "apart"),
    (f"from some_library import train\ntrain({NORM}(3))", "apart"),
    (f"isinstance(layer, {NORM})", "can tell"),
    (f"layer = {SYNC}\nlayer(3, fuse_relu=True)", "can tell"),
    (f"{NORM}(3, 1e-5, True, False)", "an option"),
    (f"{SYNC}(3, **options)", "an option"),
]
#: Code that comes near one of those.
TORCH = [
    f"import numpy\n{NORM}(3, eps=0.1), torch.nn.LayerNorm(3)",
    f"{SYNC}(3, 1e-3)\nif __name__ == '__main__':\n    isinstance(layer, torch.nn.Linear)",
]
#: Ways to import from a clone of apex's repository, each with the name that it gives the package.
FROM_A_CLONE = [
    ("from apex import apex", "apex."),
    ("from apex import apex as nv", "nv."),
    ("import apex.apex", "apex.apex."),
    ("import apex.apex.amp", "apex.apex."),
    ("import apex.apex as apex", "apex."),
    ("from apex.apex import amp, optimizers", ""),
    ("import apex.apex.amp as amp\nimport apex.apex.optimizers as optimizers", ""),
    ("from vendor.apex.apex import amp, optimizers", ""),
]
TRAINING = """\
import torch
{imports}
torch.manual_seed(0)
net = torch.nn.Linear(4, 1)
optimizer = {optimizer}(net.parameters(), 0.05)
net, optimizer = {package}amp.initialize(net, optimizer, opt_level="O1", verbosity=0)
for x in torch.randn(30, 8, 4):
    loss = (net(x).float() - x[:, :1]).square().mean() / 2
    optimizer.zero_grad()
    with {package}amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
"""


def fixed(root, code, **options):
    files = {"train.py": f"import torch\nimport apex\n{code}\n"}
    result = harness.fix(root, files, CODES, **options)
    assert result.remaining == []
    reasons = " ".join(note.message for note in result.notes if note.code == "APEX002")
    return result.files["train.py"], reasons


@pytest.mark.parametrize(
    "case", harness.load(CASES / "apex_parts.toml", CASES / "apex_remains.toml")
)
def test_case(case, tmp_path):
    harness.verify(case, tmp_path)


@pytest.mark.parametrize(("code", "reason"), NOT_TORCH)
def test_the_shim_where_torch_differs(tmp_path, code, reason):
    text, reasons = fixed(tmp_path, code)
    assert text == f"import torch\nimport amp_shim as apex\n{code}\n"
    assert reason in reasons


@pytest.mark.parametrize("code", TORCH)
def test_torch_where_nothing_differs(tmp_path, code):
    text, reasons = fixed(tmp_path, code)
    assert (reasons, "apex" in text, "amp_shim" in text) == ("", False, False)


@pytest.mark.parametrize(
    ("options", "reason"), [({"to": "shim"}, "needs amp-shim"), ({"device_type": "cpu"}, "the CPU")]
)
def test_options_that_rule_out_torch(tmp_path, options, reason):
    text, reasons = fixed(tmp_path, f"{SYNC}(3)", **options)
    assert "import amp_shim as apex" in text
    assert reason in reasons


def test_a_class_test_in_a_file_that_nothing_imports(tmp_path):
    files = {
        "train.py": f"import apex\n{NORM}(3)\n",
        "plugin.py": "import torch\nNO_DECAY = (torch.nn.LayerNorm,)\n",
    }
    result = harness.fix(tmp_path, files, CODES)
    assert "amp_shim" in result.files["train.py"]
    assert [(n.path.name, n.line) for n in result.notes] == [("plugin.py", 2)]


@pytest.mark.parametrize(("imports", "package"), FROM_A_CLONE)
@pytest.mark.parametrize(("to", "fused"), [("native", False), ("native", True), ("shim", True)])
def test_a_clone_of_apex_in_the_project(tmp_path, imports, package, to, fused):
    modules = ("__init__.py", "amp/__init__.py", "optimizers/__init__.py")
    clones = (f"{home}apex/apex/{name}" for home in ("", "vendor/") for name in modules)
    harness.write(tmp_path, dict.fromkeys(clones, "raise ImportError"))
    optimizer = f"{package}optimizers.FusedSGD" if fused else "torch.optim.SGD"
    files = {"train.py": TRAINING.format(imports=imports, package=package, optimizer=optimizer)}
    assert "APEX001" in [finding.code for finding in harness.check(tmp_path, files, "APEX")]
    result = harness.fix(tmp_path, files, "APEX", to=to, device_type="cpu")
    assert result.remaining == []
    assert ("amp_shim" in result.files["train.py"]) == fused
    try:
        assert harness.run(tmp_path, result.files)[0]["loss"] < 0.1
    finally:
        amp_shim.reset()


def test_a_target_too_old_for_the_shim(tmp_path):
    shipped = {"a.py": "from apex.optimizers import FusedLAMB\nFusedLAMB(p)\n"}
    [left] = harness.fix(tmp_path, shipped, CODES, target_torch=(1, 13)).remaining
    assert "torch 2.4" in left.message
    assert "torch 2.4" in fixed(tmp_path, "apex.parallel.LARC.LARC(o)", target_torch=(1, 13))[1]


def test_what_still_speaks_of_apex_is_named(tmp_path):
    others = {
        "requirements.txt": "torch\napex==0.1\napex-charts\n",
        "docker/Dockerfile": "# apex\nRUN git clone https://github.com/NVIDIA/apex\n",
        "scripts/setup.sh": "pip install ./apex\npython train.py --apex\n",
    }
    harness.write(tmp_path, others)
    code = "from apex import amp\nrun()  # needs Apex\nuse_apex('apex', help='use apex')\n# capex\n"
    notes = harness.fix(tmp_path, {"train.py": code}, "APEX").notes
    assert sorted((note.path.name, note.line) for note in notes) == [
        ("Dockerfile", 2),
        ("requirements.txt", 2),
        ("setup.sh", 1),
        ("train.py", 1),
        ("train.py", 2),
    ]


def test_a_handler_that_does_other_work_outlives_the_migration(tmp_path):
    guard = "try:\n    from apex import amp\nexcept ImportError:\n    os.system('unzip a.zip')\n"
    loop = """\
net = torch.nn.Linear(1, 1)
net, opt = amp.initialize(net, torch.optim.SGD(net.parameters()))
with amp.scale_loss(net(x), opt) as scaled:
    scaled.backward()
opt.step()
"""
    result = harness.fix(tmp_path, {"train.py": f"import os, torch\n{guard}{loop}"}, "APEX")
    assert guard in result.files["train.py"]
    assert "scale_loss" not in result.files["train.py"]
    [left] = result.remaining
    assert "its handler does other work" in left.message
