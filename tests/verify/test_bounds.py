"""Which runs are made, and the bounds on rounding, on made-up runs."""

import pytest

from codemods.verify import verdict
from codemods.verify.coverage import Coverage
from codemods.verify.records import Pass, Run, Step, Summary, Update

LEVEL = [1] * 6


def run_with(gradients, loss=1.0, sketch=(1, 0), dtype="float16"):
    def step(norm):
        backward = Pass(loss, 128.0, False, "train.py:1", 0, [dtype], {}, False, False, None)
        change = Summary([0.1], [0.1])
        update = Update(["w"], [(1, {})], [1.0], [0.0], Summary([norm], sketch), change, change)
        return Step([backward], update, "train.py:2", {"net": {dtype: ""}}, {}, {}, [], 1, 1, 1)

    return Run({0: list(map(step, gradients))}, called_a_model=True)


def versions(after=None, repaired=dict, adds_amp=False):
    return verdict.Versions(
        {}, after, repaired, lambda run: adds_amp, lambda *_: Coverage(True, [])
    )


@pytest.mark.parametrize(
    ("after", "pinned", "again", "expected", "step", "runs"),
    [
        ([1, 1.003, 1, 1, 1, 1], None, None, "same", None, 2),
        ([1, 1, 1.1, 2, 3, 4], [1, 1.02, 0.98, 1.01, 0.99, 1], None, "same", None, 4),
        ([1, 1, 1.1, 2, 3, 4], [1, 1, 1.1, 1, 1, 1], LEVEL, "different", 3, 5),
        ([1.01] * 6, [1.01] * 6, LEVEL, "different", 1, 5),
        ([1, 2, 1, 1, 1, 1], [1, 2, 1, 1, 1, 1], [1, 3, 1, 1, 1, 1], "cannot tell", None, 5),
        ([1, 2, 1, 1, 1, 1], [1, 2, 1, 1, 1, 1], [1, 1, 3, 1, 1, 1], "different", 2, 5),
        ([1, 1], None, None, "different", 3, 2),
        ([1, 2, 3], LEVEL, None, "cannot tell", None, 4),
    ],
)
def test_a_gap_is_judged_with_the_weights_pinned(after, pinned, again, expected, step, runs):
    norms = {"after": after, "after, pinned": pinned, "before, again": again}

    result = verdict.verify(lambda variant: run_with(norms.get(variant.label, LEVEL)), versions())

    found = result.difference and result.difference.step
    assert (result.verdict, found, len(result.runs)) == (expected, step, runs)


@pytest.mark.parametrize(
    ("dtype", "loss", "expected"),
    [
        ("float32", 1.005, "same"),
        ("float32", 1.05, "different"),
        ("float32", 1.0, "different"),
        ("float16", 1.002, "cannot tell"),
    ],
)
def test_gradients_that_rounding_may_have_turned(dtype, loss, expected):
    def run(variant):
        is_new = variant.label.startswith("after")
        return run_with(LEVEL, loss, (0.8, 0.6)) if is_new else run_with(LEVEL, dtype=dtype)

    assert verdict.verify(run, versions(adds_amp=True)).verdict == expected


def test_fixes_that_only_make_the_project_run_leave_nothing_to_compare():
    fixed = {"train.py": b"fixed"}

    result = verdict.verify(
        lambda variant: Run(status=1, output="RuntimeError"), versions(fixed, lambda: fixed)
    )

    assert (result.verdict, result.output) == ("cannot tell", "RuntimeError")
    assert "no earlier training" in result.reason
