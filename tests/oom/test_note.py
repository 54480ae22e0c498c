"""What can be checked in this process: a GPU's messages, and that nothing is kept alive."""

import copy
import gc
import os
import sys
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn

from amp_shim import oom
from amp_shim.oom import _diagnosis, _failure, _fatal, _note, _rehearsal, _room
from amp_shim.oom._usage import Usage
from amp_shim.optimizers import FusedLAMB

GIB = 2**30
CUDA_MESSAGE = (
    "CUDA out of memory. Tried to allocate 96.00 MiB. GPU 1 has a total capacity of 16.00 GiB of "
    "which 0 bytes is free. Including non-PyTorch memory, this process has 11.50 GiB memory in "
    "use. Of the allocated memory 8.00 GiB is allocated by PyTorch, and 3.00 GiB is reserved by "
    "PyTorch but unallocated."
)


@pytest.fixture(autouse=True)
def _unwatched():
    oom.unwatch()
    yield
    oom.unwatch()


def test_reads_a_cuda_message():
    failure = _failure.recognise(torch.cuda.OutOfMemoryError(CUDA_MESSAGE))
    assert (failure.device, failure.requested) == (torch.device("cuda:1"), 96 * 2**20)
    assert _room.on_gpu(failure) == _room.Room(8 * GIB, fragmented=3 * GIB, elsewhere=5 * GIB)


def test_a_memory_fraction_caps_the_room():
    message = CUDA_MESSAGE.replace("0 bytes is free.", "4.00 GiB is free. 11.00 GiB allowed;")
    room = _room.on_gpu(_failure.recognise(RuntimeError(message)))
    assert room == _room.Room(8 * GIB, fragmented=3 * GIB, elsewhere=0)


def test_remedies_for_a_gpu():
    failure = _failure.recognise(RuntimeError(CUDA_MESSAGE.replace("GPU 1", "GPU 0")))
    diagnosis = replace(
        _diagnosis.diagnose(failure, [], reserve=0),
        failure=replace(failure, phase=_failure.Phase.FORWARD),
        usage=Usage(GIB, 0, 0, GIB, 0, activations=7 * GIB, other=0),
        state_to_come=2 * GIB,
        demand=_rehearsal.Demand([(0, 12 * GIB)]),
        rows=12,
    )
    note = " ".join(_note.write(1, diagnosis).split())
    for expected in ["on cuda:0", "size by 4", "Mixed precision", "expandable", "nvidia-smi"]:
        assert expected in note


@pytest.mark.parametrize("error", [RuntimeError("shapes differ"), ValueError(CUDA_MESSAGE)])
def test_other_errors_get_no_note(error, capfd):
    oom.watch()
    _fatal._report(error)
    assert capfd.readouterr().err == ""


def test_a_fault_in_the_note_still_gives_a_headline(monkeypatch, capfd):
    def fail(*args):
        raise MemoryError

    monkeypatch.setattr(_diagnosis, "diagnose", fail)
    oom.watch()
    error = torch.cuda.OutOfMemoryError(CUDA_MESSAGE)
    _fatal._report(error)
    assert "out of memory on cuda:1" in capfd.readouterr().err
    assert error.args == (CUDA_MESSAGE,)


@pytest.mark.parametrize(
    "make",
    [
        torch.optim.AdamW,
        torch.optim.RMSprop,
        lambda params: torch.optim.SGD(params, momentum=0.9),
        lambda params: torch.optim.Adam(params, amsgrad=True, foreach=True),
        FusedLAMB,
    ],
)
def test_predicts_an_optimizers_state_without_touching_it(make):
    model = nn.Linear(30, 20)
    optimizer, calls = make(model.parameters()), []
    optimizer.register_step_post_hook(lambda *args: calls.append(args))
    predicted = _rehearsal.rehearse_update(optimizer, torch.device("cpu"))
    assert not optimizer.state
    assert not calls

    model(torch.ones(30)).sum().backward()
    optimizer.step()
    states = optimizer.state.values()
    assert predicted.state == sum(value.nbytes for state in states for value in state.values())


def test_rehearsal_tells_what_grows_with_the_batch():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))
    before = copy.deepcopy(model.state_dict())

    def demand(rows):
        call = _failure.Call(model, (torch.ones(rows, 16),), {})
        return _rehearsal.rehearse_pass(call, True, torch.autocast("cpu", enabled=False))

    assert demand(8000).peak(8) == pytest.approx(demand(1000).peak(), rel=0.02)
    torch.testing.assert_close(model.state_dict(), before)
    assert all(param.grad is None for param in model.parameters())


def test_watching_keeps_nothing_alive():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    oom.watch([model], [optimizer])
    optimizer.step()
    references = [weakref.ref(each) for each in (model, model.weight, optimizer)]
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_unwatch_undoes_any_number_of_watches():
    hooks = sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks
    before = len(hooks), len(_fatal._explainers)
    oom.watch()
    oom.watch()
    assert len(hooks) == before[0] + 1
    oom.unwatch()
    assert (len(hooks), len(_fatal._explainers)) == before


@pytest.mark.parametrize(
    ("variables", "interactive", "line"),
    [
        ({"AMP_SHIM_COMMAND": "bash 'a b.sh'"}, False, "amp-shim --save-memory bash 'a b.sh'"),
        ({"AMP_SHIM_COMMAND": "make", "LOCAL_RANK": "1"}, False, "amp-shim --save-memory make"),
        (
            {"AMP_SHIM_COMMAND": "a.py", "AMP_SHIM_CPU": "1"},
            False,
            "amp-shim --cpu --save-memory a.py",
        ),
        ({}, False, "amp-shim --save-memory python 'a b.py'"),
        ({"LOCAL_RANK": "1"}, False, "amp-shim --save-memory"),
        ({"AMP_SHIM_COMMAND": "jupyter lab"}, True, "amp_shim.install(save_memory=True)"),
    ],
)
def test_what_to_paste(variables, interactive, line, monkeypatch):
    monkeypatch.setattr(_fatal, "is_interactive", lambda: interactive)
    monkeypatch.setattr(sys, "orig_argv", ["python", "a b.py"])
    with mock.patch.dict(os.environ, variables, clear=True):
        assert _note._save_memory()[1].strip() == line
