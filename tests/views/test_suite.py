"""The cases in cases.toml, which are labelled by execution, must all come out right."""

import sys
from pathlib import Path

import pytest

from tests.views import harness

if sys.version_info < (3, 11):
    pytest.skip("score.py needs tomllib", allow_module_level=True)

from tests.views import score

CASES = score.load_cases(Path(__file__).with_name("cases.toml"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_case(case, tmp_path):
    files = {"case.py": case.source}
    lines = {finding.line for finding in harness.check(tmp_path, files)}
    fixed, _ = harness.fix(tmp_path, files)
    verdict, detail = score.judge_rewrite(case, fixed["case.py"])

    assert verdict != "broken", detail
    if not case.undecidable:
        assert [site for site in case.sites if not lines.intersection(site)] == []
        assert lines.difference(case.tolerated, *case.sites) == set()
        assert (verdict == "fixed") == (case.fix in score.MECHANICAL)
