"""Each case is checked and fixed, and run before and after."""

from pathlib import Path

import pytest
import torch

from tests import harness
from tests.views import execution

FOLDER = Path(__file__).with_name("cases")
PROGRAMS, IMPORTS, MODELS = (FOLDER / f"{name}.toml" for name in ("programs", "imports", "models"))
#: Each of these defines `f(x)`.
FUNCTIONS = sorted({*FOLDER.glob("*.toml")} - {PROGRAMS, IMPORTS, MODELS})


@pytest.mark.parametrize("case", harness.load(*FUNCTIONS))
def test_function(case, tmp_path):
    source = case.before[harness.SCRIPT]
    before = execution.load(source)
    assert execution.raises_view_error(before) == bool(harness.marks(case.files))

    fixed = harness.verify(case, tmp_path).files[harness.SCRIPT]
    if fixed != source:
        after = execution.load(fixed)
        torch.testing.assert_close(execution.observe(after), execution.intended(source))
        with torch.no_grad():
            results = [execution.observe(function, grad=False) for function in (before, after)]
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("case", harness.load(PROGRAMS))
def test_program(case, tmp_path):
    def run(files):
        return harness.run(tmp_path, files)[0]["run"]()

    reference = case.extra.get("reference")
    if reference:
        with pytest.raises(RuntimeError, match=execution.VIEW_ERROR):
            run(case.before)
    assert case.extra.get("undecidable") or bool(reference) == bool(harness.marks(case.files))

    expected = run({harness.SCRIPT: reference} if reference else case.before)
    fixed = harness.verify(case, tmp_path).files
    if fixed != case.before:
        torch.testing.assert_close(run(fixed), expected)


@pytest.mark.parametrize("case", harness.load(IMPORTS))
def test_across_files(case, tmp_path):
    harness.verify(case, tmp_path)


@pytest.mark.parametrize("case", harness.load(MODELS))
def test_model(case, tmp_path):
    if harness.marks(case.files):
        with pytest.raises(RuntimeError, match=r"a view of a leaf|is a view and"):
            harness.run(tmp_path, case.before)
    fixed = harness.verify(case, tmp_path)
    if not fixed.remaining:
        variables, _ = harness.run(tmp_path, fixed.files)
        assert variables.get("result") == pytest.approx(case.extra.get("result"), abs=1e-3)
