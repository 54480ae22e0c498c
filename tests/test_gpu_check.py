from types import SimpleNamespace

import pytest
import torch

from benchmarks import shim_cost
from tests import gpu_check


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main([]) == 1
    assert "needs a GPU" in capsys.readouterr().err


def test_only_a_suite_that_ran_on_the_device_and_passed_is_ok():
    def item(path, device):
        callspec = SimpleNamespace(params={"device": device})
        return SimpleNamespace(path=gpu_check.TESTS / path, nodeid=path, callspec=callspec)

    ends = {"shim/conformance/a": "passed", "shim/b": "passed", "shim/c": "failed"}
    ends["apex_modules/d"] = "skipped"
    outcomes = gpu_check.Outcomes("cuda")
    outcomes.pytest_collection_modifyitems(
        [*(item(p, "cuda") for p in ends), item("shim/e", "cpu")]
    )
    for name, end in ends.items():
        report = SimpleNamespace(nodeid=name, when="call", outcome=end, passed=end == "passed")
        outcomes.pytest_runtest_logreport(report)
    assert gpu_check.report("cpu", outcomes.rows(), outcomes.failures()).splitlines()[4:] == [
        "| Conformance with apex | 1 passed | ok |",
        "| The shim | 1 passed, 1 failed | FAILED |",
        "| Optimizers, norms and fp16_utils | 1 skipped | FAILED |",
        "",
        "- `shim/c`",
    ]


@pytest.mark.parametrize(
    ("memory", "syncs", "ok"), [(1.01, 1, True), (1.03, 1, False), (1.01, 2, False)]
)
def test_o1_fails_on_memory_and_on_syncs(monkeypatch, memory, syncs, ok):
    cost = shim_cost.Cost([1.1, 1.2, 1.3], memory, syncs, native_syncs=1)
    monkeypatch.setattr(shim_cost, "measure", lambda *args, **kwargs: cost)
    _, result, passed = gpu_check.overhead("cuda", "O1")
    assert passed is ok
    assert "time 1.20x, not judged" in result
