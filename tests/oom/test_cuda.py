"""Real failures on a GPU, under a limit of 1 GiB for the process."""

import subprocess
import sys

import pytest

from tests.devices import CUDA
from tests.oom.conftest import Outcome

PROGRAM = """
import sys
import torch
import amp_shim as amp
from torch import nn

device, level, rows = sys.argv[1:]
torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
blocks = (nn.TransformerEncoderLayer(512, 2, 512, batch_first=True) for _ in range(4))
model = nn.Sequential(nn.Embedding(100, 512), *blocks).to(device)
model, optimizer = amp.initialize(model, torch.optim.Adam(model.parameters()), opt_level=level)
for _ in range(4):
    loss = model(torch.randint(100, (int(rows), 128), device=device)).square().mean()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def train(*arguments):
    command = [sys.executable, "-c", PROGRAM, *map(str, arguments)]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    return Outcome(ended.returncode, ended.stderr)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("device", [CUDA])
def test_the_advised_batch_fits(device, level):
    failed = train(device, level, 512)
    assert "on cuda:0 in the forward pass of step 1" in failed.note
    assert "nvidia-smi" not in failed.note
    assert train(device, level, 512 // failed.factor).status == 0
