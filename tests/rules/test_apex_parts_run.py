"""The codemod's idea of amp_shim is true, and what it sends to torch computes the same."""

import importlib
import inspect
import pkgutil
import sys

import pytest
import torch
import torch.distributed as dist

from codemods.migration.apex.parts import catalogue
from tests.rules.projects import migrate

SCRIPT = """\
import torch
import apex

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(3, 4), {layer}, torch.nn.Linear(4, 1))
model = {model}
optimizer = {optimizer}
for x in torch.randn(8, 5, 3):
    optimizer.zero_grad()
    (model(x) - 1).square().mean().backward()
    optimizer.step()
"""
PLAIN = {
    "layer": "torch.nn.Tanh()",
    "model": "net",
    "optimizer": "torch.optim.SGD(net.parameters(), lr=0.1)",
}
ADAM = "apex.optimizers.FusedAdam(net.parameters(), 0.1"
TWINS = [
    ("optimizer", f"{ADAM})"),
    ("optimizer", f"{ADAM}, betas=(0.5, 0.9), weight_decay=0.3, bias_correction=True)"),
    ("optimizer", f"{ADAM}, adam_w_mode=False, weight_decay=0.3)"),
    ("optimizer", "apex.optimizers.FusedSGD(net.parameters(), 0.1, 0.9, 0.2, set_grad_none=True)"),
    ("layer", "apex.normalization.FusedLayerNorm(4, 0.1, memory_efficient=True)"),
    ("model", "apex.parallel.DistributedDataParallel(net)"),
]


def shim_module(name):
    return importlib.import_module(name.replace("apex", "amp_shim", 1))


def public_modules(name):
    yield name
    for info in pkgutil.iter_modules(getattr(shim_module(name), "__path__", [])):
        if not info.name.startswith("_"):
            yield f"{name}.{info.name}"


def test_the_catalogue_lists_what_the_shim_exports():
    packages = ["apex.fp16_utils", "apex.normalization", "apex.optimizers", "apex.parallel"]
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


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:`broadcast_buffers` is deprecated")
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(("slot", "code"), TWINS)
def test_torch_trains_as_the_shim_does(tmp_path, slot, code):
    def trained(to):
        text, _ = migrate(tmp_path, SCRIPT.format(**PLAIN | {slot: code}), "APEX004", to=to)
        assert ("amp_shim" in text) == (to == "shim")
        namespace = {}
        exec(text, namespace)
        return namespace["model"].state_dict()

    torch.testing.assert_close(trained("native"), trained("shim"))
