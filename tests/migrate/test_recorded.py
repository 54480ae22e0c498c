"""Migrated projects train as they did under the real apex."""

import io
import json
import tokenize

import pytest

from tests.migrate import harness

CASES = harness.load_cases("recorded.toml")


def comments(text):
    tokens = tokenize.generate_tokens(io.StringIO(text).readline)
    return {token.string.rstrip() for token in tokens if token.type == tokenize.COMMENT}


def assert_as_recorded(folder, case):
    for run in case["runs"]:
        harness.assert_trains_alike(harness.run(folder, run["argv"]), json.loads(run["expected"]))


@pytest.mark.parametrize("case", CASES)
def test_migrated(case, tmp_path):
    result = harness.migrate(harness.write(tmp_path, case["files"]))
    migrated = harness.read(tmp_path)

    if case["outcome"] == "untouched":
        assert migrated == case["files"]
    else:
        assert harness.outcome(tmp_path) == case["outcome"]
    assert not [finding for finding in result.remaining if finding.code.startswith("AMP")]
    for name, text in case["files"].items():
        assert comments(text) - set(case.get("removable_comments", [])) <= comments(migrated[name])
    assert not harness.migrate(tmp_path).changes
    assert_as_recorded(tmp_path, case)


@pytest.mark.parametrize("case", [c for c in CASES if c.values[0]["outcome"] == "native"])
def test_on_the_shim_first_and_native_later(case, tmp_path):
    harness.migrate(harness.write(tmp_path, case["files"]), to="shim")
    assert harness.outcome(tmp_path) == "shim"
    assert_as_recorded(tmp_path, case)

    harness.migrate(tmp_path)
    assert harness.outcome(tmp_path) == "native"
    assert_as_recorded(tmp_path, case)
