"""Writes ``VERSION.pt``, what a user of that release had stored, with the release on the path::

PYTHONPATH=RELEASE python tests/shim/stored/make.py VERSION
"""

import copy
import sys
from pathlib import Path

import torch
from torch import nn

import amp_shim as amp
from amp_shim.optimizers import FusedAdam


def build():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    return model, FusedAdam(model.parameters(), lr=0.01)


def train(model, optimizer):
    inputs = torch.arange(12.0).view(4, 3).cos()
    optimizer.zero_grad()
    with amp.scale_loss(model(inputs).float().square().mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()


def stored_at(level):
    torch.manual_seed(0)
    model, optimizer = amp.initialize(*build(), opt_level=level, max_loss_scale=256, verbosity=0)
    for _ in range(3):
        train(model, optimizer)
    stored = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "amp": amp.state_dict(),
        "masters": list(amp.master_params(optimizer)),
        "whole": (model, optimizer),
    }
    stored = copy.deepcopy(stored)
    train(model, optimizer)
    stored["next"] = list(amp.master_params(optimizer))
    amp.reset()
    return stored


if __name__ == "__main__":
    path = Path(__file__).with_name(f"{sys.argv[1]}.pt")
    torch.save({level: stored_at(level) for level in ("O1", "O2")}, path)
