"""Whatever a random program does, its fixed form does the same, or what its author meant."""

import pytest
import torch

from tests.views import harness, programs

BATCHES, SIZE = 8, 40


def outcome(function, **options):
    """Values and gradients, or the text of the error."""
    try:
        return harness.observe(function, **options)
    except RuntimeError as error:
        return str(error)


def assert_same(actual, expected, source):
    assert not isinstance(actual, str), source
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, msg=lambda m: m + source)


def judge(seed, root):
    source = harness.IMPORTS + programs.program(seed)
    fixed, left = harness.fix(root, {"program.py": source})
    assert harness.fix(root, fixed)[0] == fixed
    fixed = fixed["program.py"]
    before, after = harness.load(source), harness.load(fixed)
    assert_same(outcome(after, grad=False), outcome(before, grad=False), source + fixed)

    old, new = outcome(before), outcome(after)
    if not isinstance(old, str):
        assert_same(new, old, source + fixed)
        return "worked"
    if not harness.VIEW_ERROR.search(old):
        return "has another fault"
    if not isinstance(new, str):
        assert_same(new, harness.intended(source), source + fixed)
        return "fixed"
    if left:
        return "reported"
    return "missed" if harness.VIEW_ERROR.search(new) else "has another fault"


@pytest.mark.parametrize("batch", range(BATCHES))
def test_random_programs(batch, tmp_path):
    verdicts = [judge(batch * SIZE + index, tmp_path) for index in range(SIZE)]
    assert verdicts.count("fixed") >= SIZE // 4
    assert verdicts.count("missed") <= 1
    assert verdicts.count("has another fault") <= SIZE // 6
