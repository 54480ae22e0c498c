"""The bounds on rounding, on made-up runs."""

import pytest

from codemods.verify import verdict
from codemods.verify.records import Pass, Run, Step, Update


def run_with(losses):
    update = Update(["weight"], [1.0], [1.0], [0.1], [0.1])
    steps = [Step([Pass(loss, None, "train.py:1")], update) for loss in losses]
    return Run({0: steps}, called_a_model=True)


@pytest.mark.parametrize(
    ("after", "perturbed", "again", "expected", "step"),
    [
        ([1, 1.003, 1], None, [1, 1, 1], "same", None),
        ([1, 1.02, 1], [1, 1.01, 1], [1, 1, 1], "same", None),
        ([1, 1.02, 1], [1, 1.001, 1.1], [1, 1, 1], "different", 2),
        ([1, 1, 2], [1, 1, 2], [1, 1, 1], "cannot tell", None),
        ([1, 1, 1], None, [1, 1, 1.1], "cannot tell", None),
        ([1.1, 1, 1], [1, 1, 1], [1, 1, 1.1], "different", 1),
        ([1, 1], None, [1, 1, 1], "different", 3),
    ],
)
def test_a_gap_is_measured_against_the_controls(after, perturbed, again, expected, step):
    losses = {
        "before": [1, 1, 1],
        "after": after,
        "before, again": again,
        "before, perturbed": perturbed,
    }
    versions = verdict.Versions({}, {}, dict, lambda run: False)

    result = verdict.verify(lambda variant: run_with(losses[variant.label]), versions)

    assert (result.verdict, result.difference and result.difference.step) == (expected, step)


def test_fixes_that_only_make_the_project_run_leave_nothing_to_compare():
    fixed = {"train.py": b"fixed"}
    versions = verdict.Versions({}, fixed, lambda: fixed, lambda run: False)

    result = verdict.verify(lambda variant: Run(status=1, output="RuntimeError"), versions)

    assert (result.verdict, result.output) == ("cannot tell", "RuntimeError")
    assert "no earlier training" in result.reason
