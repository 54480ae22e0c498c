"""Whatever a training program is made of, its migration trains as it does on the shim.

`python -m tests.migration.test_generated FIRST LAST` tries other seeds, and counts the forms.
"""

import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import pytest

from tests.migration import programs, training

SEEDS = range(60)


def compare(seed, root):
    """The form that the program ends in, and whether any of its runs could be compared."""
    files, runs = programs.program(seed)
    fixed = training.migrate(root, files, opt_level="O1").files
    if (form := training.form(fixed)) == "shim":
        return form
    assert training.migrate(root, fixed, opt_level="O1").files == fixed
    reference = {name: text.replace("from apex", "from amp_shim") for name, text in files.items()}
    for argv in runs:
        try:
            expected = training.run(root, reference, argv)
        except (AttributeError, RuntimeError, TypeError, ZeroDivisionError):
            continue  # These parts do not fit together at this level, on the shim either.
        training.assert_trains_alike(training.run(root, fixed, argv), expected)
        form = form.removesuffix(", run") + ", run"
    return form


@pytest.mark.parametrize("seed", SEEDS)
def test_trains_as_on_the_shim(seed, tmp_path):
    compare(seed, tmp_path)


def test_the_seeds_reach_both_native_forms(tmp_path):
    made = (programs.program(seed).files for seed in range(30))
    fixed = (training.migrate(tmp_path / str(i), f, opt_level="O1") for i, f in enumerate(made))
    forms = Counter(training.form(result.files) for result in fixed)
    assert min(forms["plain"], forms["general"]) >= 6, forms


if __name__ == "__main__":
    outcomes = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[compare(seed, Path(folder))] += 1
            except Exception as error:
                outcomes["different"] += 1
                print(seed, traceback.format_exception_only(error)[-1].strip()[-200:], flush=True)
    print(dict(outcomes))
