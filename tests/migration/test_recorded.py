"""Migrated projects train as they did under the real apex."""

import io
import json
import tokenize
from pathlib import Path

import pytest

from tests import harness
from tests.migration import training

FOLDER = Path(__file__).with_name("cases")
CASES = harness.load(FOLDER / "recorded.toml", FOLDER / "traps.toml", FOLDER / "research.toml")
NATIVE = [case for case in CASES if case.values[0].extra["form"] in ("plain", "general")]


def comments(text):
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return {token.string.rstrip() for token in tokens if token.type == tokenize.COMMENT}


def assert_as_recorded(root, files, case):
    for run in case.extra["runs"]:
        if training.outcome(files) == "native" and {"O2", "O3"} & set(run["argv"]):
            with pytest.raises((AssertionError, SystemExit), match=r"runs at O1|^2$"):
                training.run(root, files, run["argv"])
            continue
        report = training.run(root, files, run["argv"])
        training.assert_trains_alike(report, json.loads(run["expected"]))


@pytest.mark.parametrize("case", CASES)
def test_migrated(case, tmp_path):
    fixed = training.migrate(tmp_path, case.before)

    if case.extra["form"] == "untouched":
        assert fixed.files == case.before
    else:
        assert training.form(fixed.files) == case.extra["form"]
    assert not [finding for finding in fixed.remaining if finding.code.startswith("AMP")]
    for name, text in case.before.items():
        kept = comments(text) - set(case.extra.get("removable_comments", []))
        assert kept <= comments(fixed.files[name])
    assert training.migrate(tmp_path, fixed.files).files == fixed.files
    assert_as_recorded(tmp_path, fixed.files, case)


@pytest.mark.parametrize("case", NATIVE[::4])
def test_on_the_shim_first_and_native_later(case, tmp_path):
    shimmed = training.migrate(tmp_path, case.before, to="shim").files
    assert training.outcome(shimmed) == "shim"
    assert_as_recorded(tmp_path, shimmed, case)

    native = training.migrate(tmp_path, shimmed).files
    assert training.outcome(native) == "native"
    assert_as_recorded(tmp_path, native, case)
