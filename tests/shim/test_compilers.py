"""TorchScript and torch.compile must give the dtypes of eager code, in every pass and every run."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import amp_shim as amp
from tests.shim.training import assert_equal

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")


def softmax(x):
    return x.softmax(-1) * 2


def norms(x):
    return F.layer_norm(x, [8]) + x.var(1, keepdim=True)


def powers(x):
    return (x.pow(3) + x.exp()).log_softmax(1) @ x.t()


def large_einsum(x):
    wide = x.float() * 1000
    return torch.einsum("ij,kj->ik", wide, wide) / 1e6


@pytest.mark.parametrize("function", [softmax, norms, powers, large_einsum])
def test_a_scripted_function_trains_as_the_eager_one(device, function):
    layer, x = amp.initialize(nn.Linear(8, 8), verbosity=0), torch.randn(3, 8)

    def run(function):
        output = function(layer(x))
        return [output, *torch.autograd.grad(output.float().square().sum(), layer.parameters())]

    scripted = torch.jit.script(function)
    for _ in range(4):  # TorchScript optimizes a function after its first calls.
        assert_equal(run(scripted), run(function))


def test_reset_gives_torchscript_its_settings_back():
    strategy = torch.jit.set_fusion_strategy([("DYNAMIC", 3)])
    amp.initialize(nn.Linear(1, 1), verbosity=0)
    amp.reset()
    assert torch.jit.set_fusion_strategy(strategy) == [("DYNAMIC", 3)]


RUNS = """
import threading, torch, amp_shim as amp

product = torch.compile(lambda a: torch.einsum("ij,jk->ik", a, a))

def native():
    with torch.autocast("cpu", torch.float16, cache_enabled=False):
        shim()

def shim():
    print(product(torch.full((4, 4), 300.0))[0, 0].item())

native()
amp.initialize(torch.nn.Linear(1, 1), verbosity=0)
thread = threading.Thread(target=shim)
thread.start()
thread.join()
amp.reset()
native()
"""


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_compiled_code_is_not_shared_with_a_native_run(tmp_path):
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    command = [sys.executable, "-c", RUNS]
    printed = subprocess.check_output(command, env={**os.environ, **cache}, text=True)
    assert printed.split() == ["inf", "360000.0", "inf"]
