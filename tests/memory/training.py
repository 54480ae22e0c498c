"""Trains a program with and without ``--save-memory``, in this process."""

import contextlib
import io
import itertools
import random
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from torch import nn

import amp_shim as amp
from amp_shim.memory import _calls, _private, _recompute, _report


class Block(nn.Module):
    """Keeps about 25 times as much as its input."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def branch(self, x):
        return self.down(self.up(x).tanh().sin().cos())

    def forward(self, x):
        return x + self.branch(x)


def stack(kind=Block, count=10):
    return nn.Sequential(*(kind() for _ in range(count)))


def batch():
    return torch.randn(256, 8)


def loss_of(model):
    return model(batch()).float().square().mean()


@contextlib.contextmanager
def saving_memory():
    """``install`` for the length of a block. Gives what it says."""
    for memory in (_report._said, _calls._reused, _calls._called_by_script):
        memory.clear()
    _recompute._script_calls.clear()
    call = _calls.intercept(getattr(nn.Module, _private.CALL))
    with (
        mock.patch.object(nn.Module, _private.CALL, call),
        contextlib.redirect_stderr(io.StringIO()) as said,
    ):
        yield said


@dataclass
class Outcome:
    logged: list
    state: dict
    draws: tuple
    peak: int


def peak_of(step):
    if torch.empty(0).is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True, use_kineto=True) as profile:
        step()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def train(program, level):
    """``program`` gives a model, or a model and a function from it to a loss and what to log."""
    torch.manual_seed(0), random.seed(0), np.random.seed(0)
    made = program()
    model, forward = made if isinstance(made, tuple) else (made, loss_of)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    model, optimizer = amp.initialize(
        model, optimizer, opt_level=level, loss_scale=64.0, verbosity=0
    )
    logged = []

    def step():
        result = forward(model)
        loss, *extras = result if isinstance(result, tuple) else (result,)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
        logged.append([loss.item(), *extras])

    step(), step()
    peak = peak_of(step)
    amp.reset()
    draws = torch.rand(()).item(), random.random(), np.random.rand()
    return Outcome(logged, model.state_dict(), draws, peak)


def assert_same(program, level="O0", share=0.5):
    """The same training to the bit, in at most this share of the memory. Gives what was said."""
    plain = train(program, level)
    with saving_memory() as said:
        saved = train(program, level)
    assert saved.logged == plain.logged
    assert saved.draws == plain.draws
    torch.testing.assert_close(saved.state, plain.state, rtol=0, atol=0)
    assert saved.peak <= share * plain.peak, said.getvalue()
    return said.getvalue()
