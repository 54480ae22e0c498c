"""The AMP rules find each mistake, and leave alone the right code that resembles it."""

from pathlib import Path

import pytest

from tests import harness

NAMES = ("forwards", "regions", "scalers", "spelling", "steps")
CASES = harness.load(*(Path(__file__).parent / "cases" / f"{name}.toml" for name in NAMES))


@pytest.mark.parametrize("case", CASES)
def test_case(case, tmp_path):
    harness.verify(case, tmp_path)
