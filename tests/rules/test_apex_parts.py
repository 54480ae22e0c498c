"""APEX004 to APEX006: what becomes of the rest of apex, and of the code around its imports."""

from pathlib import Path

import pytest

from tests import harness

CASES = Path(__file__).parent / "cases"
CODES = ("APEX004", "APEX005")
ADAM = "o = apex.optimizers.FusedAdam(p"
DDP = "m = apex.parallel.DistributedDataParallel(net, delay_allreduce=True)\n"
STEP = "m(x).sum().backward()\n"
SCORER = "class Scorer:\n    def __call__(self, model):\n        return model(x)\n"
CONVERT = "net = apex.parallel.convert_syncbn_model(net)\n"
NORM = "apex.normalization.FusedLayerNorm"

#: Code for which torch's counterpart would differ, and words of the reason.
NOT_TORCH = [
    (f"{ADAM}, 0.1, False)", "not all named"),
    (f"{ADAM}, **options)", "not all named"),
    (f"{ADAM}, bias_correction=False)", "this `bias_correction`"),
    (f"{ADAM}, adam_w_mode=mode)", "this `adam_w_mode`"),
    (f"{ADAM}, max_grad_norm=1.0)", "this `max_grad_norm`"),
    (f"{ADAM})\napex.optimizers.FP16_Optimizer(o)", "leaves the code"),
    (f"{ADAM}, betas=(0, 0.9))", "not both floats"),
    (f"def resume(it):\n    it.load_state_dict(saved)\n{ADAM})\nresume(o)", "cannot resume"),
    (f"{ADAM})\nunknown.restore(o)", "leaves the code"),
    (f"{ADAM})\nnet.half()", "half weights"),
    (f"{ADAM})\nnet.to(torch.bfloat16)", "half weights"),
    (f"from amp_shim import amp\n{ADAM})\namp.initialize(net, o)", "amp, which has not gone"),
    (f"{ADAM})\no.param_groups[0]['step']", "no `step`"),
    (f"{ADAM})\nisinstance(o, apex.optimizers.FusedAdam)", "can tell"),
    ("o = apex.optimizers.FusedSGD(p, 1) if a else mine(p)\no.zero_grad()", "leaves zeros"),
    ("apex.optimizers.FusedSGD(p, 1, wd_after_momentum=True)", "this `wd_after_momentum`"),
    (f"{NORM}(3)\nisinstance(layer, torch.nn.LayerNorm)", "can tell"),
    (f"torch.nn.LayerNorm(3)\nisinstance(layer, {NORM})", "would also match"),
    (f"{NORM}(3)\ntype(layer).__name__ == 'LayerNorm'", "name of the layer's class"),
    (f"import transformers\n{NORM}(3)\ntransformers.Trainer(net)", "this library"),
    ("apex.contrib.optimizers.FusedAdam(p)", "nothing that does the same"),
    (f"{NORM}(3, 1e-5, True, False)", "not all named"),
    ("apex.normalization.FusedRMSNorm(3)", "nothing that does the same"),
    ("layer = apex.parallel.SyncBatchNorm\nlayer(3, fuse_relu=True)", "this `fuse_relu`"),
    (f"torch.optim.SGD(net.parameters())\n{CONVERT}", "misses apex's new layers"),
    (f"import timm\nnet = Net()\ntimm.prepare(net)\n{CONVERT}", "may keep or freeze"),
    (f"def freeze():\n    net.bn.weight.requires_grad = False\nfreeze()\n{CONVERT}", "freezing"),
    (f"def convert(net):\n    {CONVERT}net.bn.eval()\nconvert(net)", "freezing"),
    (DDP, "no training pass"),
    (f"{DDP}with torch.no_grad():\n    m(x)", "no training pass"),
    (f"{DDP}m.module.head(m(x)).sum().backward()", "past the wrapper"),
    (f"net = make()\n{DDP}(m(x) + net(x)).sum().backward()", "past the wrapper"),
    (f"{DDP}(m(x, 'a') + m(x, 'b')).sum().backward()", "several forward passes"),
    (f"{DDP}for _ in steps:\n    x = m(x)\nx.backward()", "several forward passes"),
    (f"{DDP}{SCORER}(m(x) + Scorer()(m)).backward()", "several forward passes"),
    (f"{DDP}m(x).backward(retain_graph=True)", "only one backward pass"),
    (f"{DDP}{STEP}m.disable_allreduce()", "no `disable_allreduce`"),
    (f"{DDP}{STEP}torch.utils.checkpoint.checkpoint(f, x)", "checkpointing"),
    (f"{DDP}{STEP}isinstance(m, apex.parallel.DistributedDataParallel)", "can tell"),
    ("apex.parallel.DistributedDataParallel(net, gradient_average=False)", "`gradient_average`"),
    ("apex.fp16_utils.to_python_float([1.0])", "may be a list"),
]
#: Code that comes near one of those.
TORCH = [
    f"{ADAM})\nnet.load_state_dict(saved)\ntorch.optim.lr_scheduler.StepLR(o, 1)",
    f"{ADAM})\ns = torch.amp.GradScaler()\ntorch.autocast('cuda', torch.float16)\ns.step(o)",
    f"{NORM}(3)\nisinstance(layer, (torch.nn.LayerNorm, {NORM}))",
    f"{ADAM})\nx = x.float() if x.dtype == torch.float16 else x",
    f"{NORM}(3)\n'LayerNorm' in type(layer).__name__",
    f"import transformers\n{NORM}(3)\ntransformers.BertTokenizer()",
    f"{CONVERT}net.bn.eval()\ntorch.optim.SGD(net.parameters())",
    f"if test:\n    net.eval()\nelse:\n    {CONVERT}",
    f"{DDP}{STEP}with torch.no_grad():\n    y = m.module.decode(m(x))\nm.module.state_dict()",
    f"{DDP}{SCORER}{STEP}with torch.no_grad():\n    y = Scorer()(m.module)",
    f"{DDP}for x in data:\n    y = m(x)\n    if y.isnan():\n        continue\n    y.backward()",
]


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
    assert text.endswith(code.replace("apex.", "amp_shim.") + "\n")
    assert reason in reasons


@pytest.mark.parametrize("code", TORCH)
def test_torch_where_nothing_differs(tmp_path, code):
    text, reasons = fixed(tmp_path, code)
    assert (reasons, "apex" in text, "amp_shim" in text) == ("", False, False)


@pytest.mark.parametrize(
    ("options", "reason"), [({"to": "shim"}, "needs amp-shim"), ({"device_type": "cpu"}, "the CPU")]
)
def test_options_that_rule_out_torch(tmp_path, options, reason):
    text, reasons = fixed(tmp_path, CONVERT, **options)
    assert "amp_shim.parallel.convert_syncbn_model" in text
    assert reason in reasons


def test_a_target_too_old_for_the_shim(tmp_path):
    shipped = {"a.py": "from apex.optimizers import FusedLAMB\nFusedLAMB(p)\n"}
    [left] = harness.fix(tmp_path, shipped, CODES, target_torch=(1, 13)).remaining
    assert "torch 2.4" in left.message
    assert "torch 2.4" in fixed(tmp_path, CONVERT, target_torch=(1, 13))[1]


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
    assert "GradScaler" in result.files["train.py"]
    [left] = result.remaining
    assert "its handler does other work" in left.message
