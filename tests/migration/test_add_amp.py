"""`--add-amp` trains as float32 does, in half precision, or changes nothing and says why."""

import textwrap

import pytest
import torch

from tests.devices import CUDA
from tests.migration import training

SCRIPT = """\
import torch
import torch.nn.functional as F
from torch import nn

import toolbox
import toy

LOG = []
net = toy.mlp()
opt = torch.optim.SGD(net.parameters(), lr=0.3)
{setup}
for i, (x, y) in enumerate(toy.batches(8)):
    {forward}
    loss.backward()
    {update}
with torch.no_grad():
    LOG.append(str(net(x).dtype))
toy.report(net, log=LOG)
"""
STEP = "opt.step()\nopt.zero_grad()"
CLIP = "nn.utils.clip_grad_norm_(net.parameters(), 0.1)"
ADDED = {
    "plain": {},
    "clip": {"update": f"{CLIP}\n{STEP}"},
    "accumulation": {"update": f"if i % 2:\n{textwrap.indent(STEP, '    ')}"},
    "logged gradient": {
        "update": f"LOG.append(sum(p.grad.norm().item() for p in net.parameters()))\n{STEP}"
    },
    "skipped step": {"update": f"if {CLIP} < 0.5:\n    opt.step()\nopt.zero_grad()"},
    "choice of optimizer": {
        "setup": "if LOG:\n    opt = torch.optim.Adam(net.parameters())\n"
        "schedule = torch.optim.lr_scheduler.StepLR(opt, 3)",
        "update": f"{STEP}\nschedule.step()",
    },
    "mask": {
        "forward": "out = net(x)\n"
        "loss = F.mse_loss(out.masked_fill(y > 0.3, -1e9).clamp(min=-1), y)"
    },
    "small constant": {"forward": "out = net(x)\nloss = ((out * 0) + 1e-9).log().mean() / 99"},
    "numpy": {
        "forward": "out = net(x)\nloss = F.mse_loss(out, y)\n"
        "LOG.append(str(out.detach().cpu().numpy().dtype))"
    },
    "averaging hook": {"setup": "net[0].weight.register_hook(lambda grad: grad / 2)"},
}
NEED_BFLOAT16 = {
    "two optimizers": {
        "setup": "other = torch.optim.SGD(net[2].parameters(), lr=0.1)",
        "update": f"other.step()\n{STEP}",
    },
    "gradient of the input": {
        "forward": "x.requires_grad_()\nloss = F.mse_loss(net(x), y)",
        "update": f"LOG.append(x.grad.norm().item())\n{STEP}",
    },
    "clip of more than the optimizer holds": {
        "setup": "opt = torch.optim.SGD(net[2].parameters(), lr=0.3)",
        "update": f"{CLIP}\n{STEP}",
    },
    "clamping hook": {"setup": "net[0].weight.register_hook(lambda grad: grad.clamp(-0.1, 0.1))"},
    "library that steps": {
        "setup": "other = toolbox.Preconditioner(net)",
        "update": f"other.step()\n{STEP}",
    },
}


def files(setup="", forward="loss = F.mse_loss(net(x), y)", update=STEP):
    forward, update = (textwrap.indent(code, "    ").strip() for code in (forward, update))
    return {"train.py": SCRIPT.format(setup=setup, forward=forward, update=update)}


def assert_added(root, before, dtype, tolerance):
    fixed = training.migrate(root, before, add_amp=True, dtype=dtype)
    assert not fixed.remaining
    assert ("GradScaler" in "".join(fixed.files.values())) == (dtype == "float16")
    assert training.migrate(root, fixed.files, add_amp=True, dtype=dtype).files == fixed.files
    report, expected = training.run(root, fixed.files), training.run(root, before)
    assert set(report["dtypes"].values()) == {f"torch.{dtype}"}
    for got, value in zip(report["logged"]["log"], expected["logged"]["log"], strict=True):
        assert got == (
            value if isinstance(value, str) else pytest.approx(value, rel=10 * tolerance)
        )
    for name, values in expected["weights"].items():
        assert report["weights"][name] == pytest.approx(values, abs=tolerance)


@pytest.mark.parametrize("name", ADDED)
def test_float16_trains_as_float32(tmp_path, name):
    assert_added(tmp_path, files(**ADDED[name]), "float16", 2e-3)


@pytest.mark.parametrize("name", ["plain", "clip", "numpy", *NEED_BFLOAT16])
def test_bfloat16_trains_as_float32(tmp_path, name):
    assert_added(tmp_path, files(**(ADDED | NEED_BFLOAT16)[name]), "bfloat16", 1e-2)


@pytest.mark.parametrize("name", NEED_BFLOAT16)
def test_gradients_that_would_stay_scaled_stop_it(tmp_path, name):
    before = files(**NEED_BFLOAT16[name])
    fixed = training.migrate(tmp_path, before, add_amp=True)
    assert fixed.files == before
    training.assert_notes(fixed, {"ADD001": "was not added.*--dtype bfloat16"})


@pytest.mark.parametrize(
    "setup",
    [
        "net = nn.DataParallel(net)",
        "from torch.nn.parallel import DataParallel as Wrapper\nnet = Wrapper(net)",
        "from torch.nn import *\nnet = DataParallel(net)",
        "class Wrapper(torch.nn.DataParallel):\n    pass\nnet = Wrapper(net)",
        "def run(x):\n    return nn.parallel.data_parallel(net, x)",
        "from mmcv.parallel import MMDataParallel\nnet = MMDataParallel(net)",
        "rnn = nn.LSTM(4, 4)",
        "from torch.nn import GRU as Layer\nrnn = Layer(4, 4)",
        "class Dropped(nn.modules.rnn.RNN):\n    pass",
        "def make(kind):\n    return getattr(nn, kind.upper())(4, 4)",
    ],
)
def test_what_a_gpu_would_run_in_float16_stops_bfloat16(tmp_path, setup):
    before, options = files(setup), {"add_amp": True}
    fixed = training.migrate(tmp_path, before, dtype="bfloat16", **options)
    assert fixed.files == before
    training.assert_notes(fixed, {"ADD001": "in float16 with no loss scale"})
    assert "GradScaler" in training.migrate(tmp_path, before, **options).files["train.py"]


@pytest.mark.parametrize(
    "setup",
    [
        "net = nn.parallel.DistributedDataParallel(net)",
        "cell = nn.LSTMCell(4, 4)",
        "class RNN(nn.Module):\n    pass\nrnn = RNN()",
        "layer = getattr(nn, 'GELU')()",
    ],
)
def test_what_keeps_bfloat16_on_a_gpu_is_given_it(tmp_path, setup):
    before = files(setup)
    fixed = training.migrate(tmp_path, before, add_amp=True, dtype="bfloat16")
    assert "torch.bfloat16" in fixed.files["train.py"]


@pytest.mark.parametrize("device", [CUDA])
def test_data_parallel_drops_the_dtype_of_autocast(device):
    model = torch.nn.DataParallel(torch.nn.Linear(2, 2, device=device), device_ids=[0, 0])
    with torch.autocast(device, torch.bfloat16):
        assert model(torch.ones(2, 2, device=device)).dtype == torch.float16


def test_a_step_that_cannot_be_found_stops_it(tmp_path):
    before = files(update="toolbox.finish(net)")
    fixed = training.migrate(tmp_path, before, add_amp=True)
    assert fixed.files == before
    training.assert_notes(fixed, {"ADD001": "no optimizer"})


def test_nothing_happens_unasked(tmp_path):
    fixed = training.migrate(tmp_path, files())
    assert (fixed.files, fixed.remaining) == (files(), [])
