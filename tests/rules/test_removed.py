"""The TORCH rules, against the torch that is installed."""

import pkgutil
import re
from pathlib import Path

import pytest
import torch

from codemods.torch_api import removed
from tests import harness

#: Gone only from the newest releases.
LATEST = ("torch.cholesky", "torch.onnx.dynamo", "torch.onnx.export_to", "torch.qr")


@pytest.mark.parametrize("case", harness.load(Path(__file__).parent / "cases" / "removed.toml"))
def test_case(case, tmp_path):
    fixed = harness.verify(case, tmp_path)
    if "raises" in case.extra and torch.__version__ >= "2.7":
        with pytest.raises(Exception, match=re.escape(case.extra["raises"])):
            harness.run(tmp_path, case.before)
    if "prints" in case.extra and torch.__version__ >= "2.7":
        assert harness.run(tmp_path, fixed.files)[1].strip() == case.extra["prints"]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="an older torch still has some")
@pytest.mark.parametrize("name", sorted(removed.NAMES))
def test_the_name_is_gone_and_its_replacement_is_there(name):
    if name.startswith(LATEST) and torch.__version__ < "2.14":
        pytest.skip("this torch still has it")
    with pytest.raises(
        (AttributeError, ImportError, RuntimeError), match=r"no attr|No mod|removed"
    ):
        pkgutil.resolve_name(name)(*[torch.eye(2)] * (2 if "solve" in name or "sq" in name else 1))
    if name in removed.MOVED:
        assert pkgutil.resolve_name(removed.MOVED[name]) is not None


@pytest.mark.parametrize(
    ("arguments", "alone"),
    [
        ('"--local_rank", type=int, default=-1', -1),
        ('"--local_rank", type=int', None),
        ('"--local-rank", default=0, type=int', 0),
        ('"-r", "--local_rank", type=int, required=True', SystemExit),
    ],
)
def test_a_fixed_script_gets_its_rank_from_both_launchers(tmp_path, monkeypatch, arguments, alone):
    code = f"import argparse\np = argparse.ArgumentParser()\np.add_argument({arguments})\n"
    fixed = harness.fix(tmp_path, {"train.py": code + "args = p.parse_args()\n"}, "TORCH")
    assert fixed.remaining == []

    def rank(*argv):
        try:
            return harness.run(tmp_path, fixed.files, argv)[0]["args"].local_rank
        except SystemExit:
            return SystemExit

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    assert rank() == alone
    assert rank("--local-rank=3") == 3
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert rank() == 2
