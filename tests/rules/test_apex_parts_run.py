"""The codemod's idea of amp_shim is true, and what it sends to torch computes the same."""

import importlib
import inspect
import pkgutil

import pytest
import torch

from codemods.migration.imports import catalogue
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

torch.manual_seed(0)
net = Net()
model = {model}
optimizer = torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9)
for step, x in enumerate(DATA):
    loss = (model(x, step // 2 % 2) - 1).square().mean()
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
"""
WRAPPER = "apex.parallel.DistributedDataParallel(net)"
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
        "apex.multi_tensor_apply",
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
    files = {"train.py": SCRIPT.format(**{"model": "net"} | slots)}
    text = harness.fix(root, files, "APEX004", to=to).files["train.py"]
    assert ("amp_shim" in text, "import apex" in text) == (to == "shim", False)
    return text


def trained(text, data=DATA):
    variables = {"DATA": data}
    exec(text, variables)
    return variables["net"].state_dict()


def test_torchs_layer_norm_trains_as_the_shims_does(tmp_path):
    slots = {"layer": "apex.normalization.FusedLayerNorm(4, 0.1)"}
    native, shim = (trained(migrated(tmp_path, to, slots)) for to in ("native", "shim"))
    torch.testing.assert_close(native, shim)


def trains_to(rank, text, expected):
    torch.testing.assert_close(trained(text, DATA[:, rank::2]), expected)


def test_two_ranks_of_the_shim_match_torch_on_the_whole_batch(tmp_path, two_ranks):
    """torch's layer needs a GPU to synchronise, so it gets both ranks' data in one process."""
    slots = {"layer": "apex.parallel.SyncBatchNorm(4, 1e-3, 0.3)"}
    expected = trained(migrated(tmp_path, "native", slots))
    two_ranks.run(trains_to, migrated(tmp_path, "shim", slots | {"model": WRAPPER}), expected)
