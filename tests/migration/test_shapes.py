"""Each shape of training code goes where it should, and then trains as it does on the shim."""

from pathlib import Path

import pytest

from tests import harness
from tests.migration import training

FOLDER = Path(__file__).with_name("cases")
NAMES = ("shapes", "precision", "indirect", "faults")
CASES = harness.load(*(FOLDER / f"{name}.toml" for name in NAMES))


@pytest.mark.parametrize("case", CASES)
def test_shape(case, tmp_path):
    reference = training.migrate(tmp_path, case.before, to="shim")
    fixed = training.migrate(tmp_path, case.before)

    assert training.form(fixed.files) == case.extra["form"], fixed.notes
    training.assert_notes(fixed, case.notes)
    assert case.extra["form"] == "shim" or not fixed.remaining
    lines = {line.strip() for text in fixed.files.values() for line in text.splitlines()}
    assert lines.issuperset(case.lines or ()), fixed.files
    if "blocks" in case.extra:
        assert fixed.files["train.py"].count("autocast(") == case.extra["blocks"]
    assert training.migrate(tmp_path, fixed.files).files == fixed.files
    for argv in case.extra.get("runs", [[]]):
        report = training.run(tmp_path, fixed.files, argv)
        training.assert_trains_alike(report, training.run(tmp_path, reference.files, argv))
        assert ("torch.float16" in report["dtypes"].values()) == ("--off" not in argv)
