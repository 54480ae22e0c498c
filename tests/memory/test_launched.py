"""Whole commands under ``amp-shim --save-memory``."""

import subprocess
import sys

import pytest

MODEL = """
import hashlib, os, sys
import torch
from apex import amp
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 8)
        self.body = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.body(x).softmax(1) + torch.ones(1, device=x.device)

def train(model, wrap, device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer = amp.initialize(model, optimizer, loss_scale=8.0, verbosity=0)
    wrapped = wrap(model)
    for _ in range(3):
        loss = wrapped(torch.randn(16, 8, device=device)).square().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
    amp.reset()
    state = b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())
    return hashlib.md5(state).hexdigest()

def make():
    return nn.Sequential(*(Block() for _ in range(4)))
"""
FOR_CUDA = """
torch.manual_seed(0)
print(train(make().cuda(), nn.DataParallel, "cuda"))
"""
TWO_RANKS = """
import apex.parallel

def work(rank):
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    ddp = nn.parallel.DistributedDataParallel
    results = [
        train(make(), ddp),
        train(make(), lambda model: ddp(model, find_unused_parameters=True)),
        train(make(), lambda model: ddp(model, static_graph=True)),
        train(apex.parallel.convert_syncbn_model(make()), apex.parallel.DistributedDataParallel),
    ]
    if rank == 1:
        print(results, flush=True)
    torch.distributed.destroy_process_group()

torch.optim.SGD([torch.zeros(1)])  # Does the slow imports once, for both ranks.
torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def said_by(program, options, folder):
    """Runs it with and without the option, which must print the same."""
    script = folder / "train.py"
    script.write_text(MODEL + program)
    runs = []
    for index, extra in enumerate([[], ["--save-memory"]]):
        command = [sys.executable, "-m", "amp_shim", *options, *extra, script, folder / str(index)]
        runs.append(subprocess.run(command, capture_output=True, text=True, timeout=300))
        assert runs[-1].returncode == 0, runs[-1].stderr
    assert runs[0].stdout == runs[1].stdout != ""
    assert "--save-memory" not in runs[0].stderr
    return runs[1].stderr


def test_a_script_for_cuda_on_the_cpu(tmp_path):
    assert said_by(FOR_CUDA, ["--cpu"], tmp_path).count("recomputes 4 blocks of Block") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_two_ranks(tmp_path):
    said = said_by(TWO_RANKS, [], tmp_path)
    assert "recomputes 4 blocks of Block" in said
    assert "alone: it exchanges tensors with other ranks" in said
