"""The codemod's idea of amp_shim is true, and what it sends to torch computes the same."""

import importlib
import inspect
import pkgutil

import pytest
import torch

from codemods.migration.parts import catalogue
from tests import harness
from tests.apex_modules.two_ranks import TwoRanks

SCRIPT = """\
import torch
from torch import nn
import apex

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 4, bias=False), {layer}, nn.Tanh())
        self.heads = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])

    def forward(self, x, head):
        return self.heads[head](self.body(x))

torch.manual_seed(SEED)
net = {net}
model = {model}
optimizer = {optimizer}
for step, x in enumerate(DATA):
    loss = (model(x, {head}) - 1).square().mean()
    loss.backward()
    logged = {logged}
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
PLAIN = {
    "layer": "nn.BatchNorm1d(4)",
    "net": "Net()",
    "model": "net",
    "optimizer": "torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)",
    "head": "step // 2 % 2",
    "logged": "0",
}
ADAM = "apex.optimizers.FusedAdam(net.parameters(), 0.1"
SGD = "apex.optimizers.FusedSGD(net.parameters(), 0.1, 0.9, 0.2, 0.1"
DDP = "apex.parallel.DistributedDataParallel(net"
ONE_PROCESS = [
    {"optimizer": f"{ADAM})", "head": "0"},
    {"optimizer": f"{ADAM}, betas=(0.5, 0.9), weight_decay=0.3, amsgrad=False)", "head": "0"},
    {"optimizer": f"{ADAM}, adam_w_mode=False, weight_decay=0.3)", "head": "0"},
    {"optimizer": f"{SGD})"},
    {"optimizer": f"{SGD}, set_grad_none=True)"},
    {"layer": "apex.normalization.FusedLayerNorm(4, 0.1, memory_efficient=True)"},
    {"logged": "apex.fp16_utils.to_python_float(loss * 2)"},
    {"logged": "apex.fp16_utils.clip_grad_norm(net.parameters(), 0.1)"},
]
WRAPPERS = [
    f"{DDP})",
    f"{DDP}, delay_allreduce=True)",
    f"{DDP}, message_size=4, gradient_predivide_factor=2.0, allreduce_always_fp32=True)",
]
SYNCHRONISED = [
    {"layer": "apex.parallel.SyncBatchNorm(4, 1e-3, 0.3)"},
    {"net": "apex.parallel.convert_syncbn_model(Net())"},
]
DATA = torch.randn(8, 6, 3, generator=torch.Generator().manual_seed(0))


def shim_module(name):
    return importlib.import_module(name.replace("apex", "amp_shim", 1))


def public_modules(name):
    yield name
    for info in pkgutil.iter_modules(getattr(shim_module(name), "__path__", [])):
        if not info.name.startswith("_"):
            yield f"{name}.{info.name}"


def test_the_catalogue_lists_what_the_shim_exports():
    packages = [
        "apex.contrib.optimizers",
        "apex.fp16_utils",
        "apex.normalization",
        "apex.optimizers",
        "apex.parallel",
    ]
    modules = {name: shim_module(name) for top in packages for name in public_modules(top)}
    exported = {
        name: {n for n in module.__all__ if not inspect.ismodule(getattr(module, n))}
        for name, module in modules.items()
    }
    assert exported == catalogue.PROVIDED


@pytest.mark.parametrize(
    ("package", "name", "argument"),
    [
        ("apex.optimizers", "FusedAdam", [torch.zeros(1)]),
        ("apex.parallel", "DistributedDataParallel", torch.nn.Linear(1, 1)),
    ],
)
def test_the_shim_refuses_the_listed_options(package, name, argument):
    for option in catalogue.REFUSED_OPTIONS[name]:
        with pytest.raises((NotImplementedError, TypeError), match=option):
            getattr(shim_module(package), name)(argument, **{option: True})


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    ranks = TwoRanks(tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


def migrated(root, to, slots):
    files = {"train.py": SCRIPT.format(**PLAIN | slots)}
    text = harness.fix(root, files, "APEX004", to=to).files["train.py"]
    assert ("amp_shim" in text, "apex" in text) == (to == "shim", False)
    return text


def trained(text, data=DATA, seed=0):
    variables = {"DATA": data, "SEED": seed}
    exec(text, variables)
    return variables["net"].state_dict(), variables["logged"]


@pytest.mark.parametrize("slots", ONE_PROCESS, ids=str)
def test_torch_trains_as_the_shim_does(tmp_path, slots):
    native, shim = (trained(migrated(tmp_path, to, slots)) for to in ("native", "shim"))
    torch.testing.assert_close(native, shim)


def trains_alike(rank, native, shim):
    """The ranks start from different weights, and keep their own running statistics."""
    results = (trained(text, DATA[:, rank::2], seed=rank) for text in (native, shim))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("model", WRAPPERS)
def test_two_ranks_train_as_on_the_shim(tmp_path, two_ranks, model):
    texts = (migrated(tmp_path, to, {"model": model}) for to in ("native", "shim"))
    two_ranks.run(trains_alike, *texts)


def trains_to(rank, text, expected):
    torch.testing.assert_close(trained(text, DATA[:, rank::2]), expected)


@pytest.mark.parametrize("slots", SYNCHRONISED, ids=str)
def test_two_ranks_of_the_shim_match_torch_on_the_whole_batch(tmp_path, two_ranks, slots):
    """torch's layer needs a GPU to synchronise, so it gets both ranks' data in one process."""
    expected = trained(migrated(tmp_path, "native", slots))
    two_ranks.run(trains_to, migrated(tmp_path, "shim", slots | {"model": WRAPPERS[0]}), expected)
