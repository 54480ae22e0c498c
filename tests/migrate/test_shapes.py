"""Each shape of training code goes where it should, and then trains as it does on the shim."""

import re
import sys

import pytest

from tests.migrate import harness

PRELUDE = """\
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD

import toy

"""


@pytest.mark.parametrize("case", harness.load_cases("shapes.toml"))
def test_shape(case, tmp_path):
    if sys.version_info < tuple(case.get("python", ())):
        pytest.skip("needs newer syntax")
    files = {name: PRELUDE + text for name, text in case["files"].items()}
    reference = harness.write(tmp_path / "reference", files)
    folder = harness.write(tmp_path / "migrated", files)
    harness.migrate(reference, to="shim")
    result = harness.migrate(folder)

    reasons = harness.messages(result, "APEX002")
    assert harness.outcome(folder) == ("shim" if "reason" in case else "native"), reasons
    assert re.search(case.get("reason", ""), reasons)
    assert re.search(case.get("note", ""), harness.messages(result, "APEX003"))
    assert not result.remaining or "reason" in case
    assert not harness.migrate(folder).changes
    for argv in case.get("runs", [[]]):
        report = harness.run(folder, argv)
        harness.assert_trains_alike(report, harness.run(reference, argv))
        assert ("torch.float16" in report["dtypes"].values()) == ("--off" not in argv)
