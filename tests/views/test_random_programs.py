"""Whatever a random program does, its fixed form does the same, or what its author meant."""

import pytest
import torch

from tests import harness
from tests.views import execution, programs

BATCHES, SIZE = 8, 40


def outcome(function, **options):
    """Values and gradients, or the text of the error."""
    try:
        return execution.observe(function, **options)
    except RuntimeError as error:
        return str(error)


def assert_same(actual, expected, source):
    assert not isinstance(actual, str), source
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, msg=lambda m: m + source)


def judge(seed, root):
    source = execution.IMPORTS + programs.program(seed)
    fixed, left, *_ = harness.fix(root, {"program.py": source}, "VIEW")
    assert harness.fix(root, fixed, "VIEW").files == fixed
    fixed = fixed["program.py"]
    before, after = execution.load(source), execution.load(fixed)
    assert_same(outcome(after, grad=False), outcome(before, grad=False), source + fixed)

    old, new = outcome(before), outcome(after)
    if not isinstance(old, str):
        assert_same(new, old, source + fixed)
        return "worked"
    if not execution.VIEW_ERROR.search(old):
        return "has another fault"
    if not isinstance(new, str):
        assert_same(new, execution.intended(source), source + fixed)
        return "fixed"
    if left:
        return "reported"
    return "missed" if execution.VIEW_ERROR.search(new) else "has another fault"


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs(batch, tmp_path):
    outcomes = [judge(batch * SIZE + index, tmp_path) for index in range(SIZE)]
    assert outcomes.count("fixed") >= SIZE // 4
    assert outcomes.count("missed") <= 1
    assert outcomes.count("has another fault") <= SIZE // 6
