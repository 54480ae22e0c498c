from types import SimpleNamespace

import torch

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
