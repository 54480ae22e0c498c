"""torch's DDP in two gloo processes. They start from different seeds and see different data."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.devices import CUDA
from tests.shim.training import assert_equal
from tests.shim.two_ranks import BAD_STEP, CASES, LEVELS, PASSES, STEPS, data, seeded_model

pytestmark = pytest.mark.skipif(
    not torch.distributed.is_available() or sys.platform == "win32", reason="needs gloo"
)


@pytest.fixture(scope="module", params=["cpu", CUDA])
def ranks(request, tmp_path_factory):
    """Each rank's results and output. One pair of processes runs every case, to save imports."""
    folder = tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.shim.two_ranks", str(rank), folder, request.param],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    return [
        {**torch.load(folder / f"{rank}.pt", "cpu", weights_only=True), "output": outputs[rank]}
        for rank in (0, 1)
    ]


def float32_reference(case):
    """One process that sees the data of both ranks, and leaves out the step that overflows."""
    model, optimizer = seeded_model(0, "cpu")
    for step in range(STEPS):
        if step == BAD_STEP and case.overflow_in is not None:
            continue
        optimizer.zero_grad()
        for inputs, targets in (data(r, step, i) for r in (0, 1) for i in range(PASSES)):
            (nn.functional.mse_loss(model(inputs), targets) / 2).backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("name", CASES)
def test_ranks_stay_bit_equal_and_train_correctly(ranks, name, level):
    case, (first, second) = CASES[name], (rank[name, level] for rank in ranks)
    assert_equal(first["weights"], second["weights"])
    assert_equal(first["masters"], second["masters"])
    assert first["scalers"] == second["scalers"]
    scales = [scaler["loss_scale"] for scaler in first["scalers"].values()]
    assert scales == [512 if case.skips else 1024] * case.losses
    masters = [master.float() for master in first["masters"]]
    torch.testing.assert_close(masters, float32_reference(case), rtol=0, atol=2e-3)


def test_options_print_on_rank_0_and_overflows_on_every_rank(ranks):
    assert ["Selected optimization level" in rank["output"] for rank in ranks] == [True, False]
    skips = sum(case.skips for case in CASES.values()) * len(LEVELS)
    assert [rank["output"].count("Gradient overflow.") for rank in ranks] == [skips, skips]
