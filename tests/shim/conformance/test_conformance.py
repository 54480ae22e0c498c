"""Compare the shim with traces recorded from NVIDIA apex at e13873de, on the CPU."""

import json
import math
from pathlib import Path

import pytest

import amp_shim
from tests.shim.conformance.scenarios import SCENARIOS

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())


def differences(want, got, tolerance, path="trace"):
    if isinstance(want, dict) and isinstance(got, dict) and want.keys() == got.keys():
        for key in want:
            yield from differences(want[key], got[key], tolerance, f"{path}.{key}")
    elif isinstance(want, list) and isinstance(got, list) and len(want) == len(got):
        for index, pair in enumerate(zip(want, got, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{index}]")
    elif not matches(want, got, tolerance):
        yield f"{path}: apex gave {want!r}, the shim {got!r}"


def matches(want, got, tolerance):
    if isinstance(want, float) and type(got) in (int, float):
        return math.isclose(want, got, rel_tol=tolerance.rel, abs_tol=tolerance.abs)
    return type(want) is type(got) and want == got


@pytest.mark.parametrize("name", sorted(SCENARIOS.keys() | EXPECTED.keys()))
def test_matches_apex(name, device):
    scenario = SCENARIOS[name]
    trace = json.loads(json.dumps(scenario.run(amp_shim)))
    assert list(differences(EXPECTED[name], trace, scenario.tolerance)) == []
