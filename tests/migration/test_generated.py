"""Whatever a training program is made of, its migration trains as it does on the shim.

`python -m tests.migration.test_generated FIRST LAST [DEVICE]` tries other seeds, and counts the
outcomes.
"""

import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.migration import programs, training

SEEDS = [*range(80), 1181]


def compare(seed, root):
    """The form that the program ends in: "shim", "native", or "eager" for the subclass."""
    files, runs = programs.program(seed)
    fixed = training.migrate(root, files).files
    if training.outcome(fixed) == "shim":
        return "shim"
    assert training.outcome(fixed) == "native"
    assert training.migrate(root, fixed).files == fixed
    reference = {name: text.replace("from apex", "from amp_shim") for name, text in files.items()}
    for argv in runs:
        try:
            expected = training.run(root, reference, argv)
        except (AttributeError, RuntimeError, TypeError, ZeroDivisionError):
            continue  # These parts do not fit together at this level, on the shim either.
        training.assert_trains_alike(training.run(root, fixed, argv), expected)
    return "eager" if "EagerGradScaler" in "".join(fixed.values()) else "native"


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("seed", SEEDS)
def test_trains_as_on_the_shim(seed, tmp_path):
    compare(seed, tmp_path)


def test_the_seeds_reach_every_form(tmp_path):
    fixed = [training.migrate(tmp_path, programs.program(seed).files).files for seed in range(30)]
    texts = ["".join(files.values()) for files in fixed]
    for form in ("amp_shim", "scaler.update()", "EagerGradScaler"):
        assert sum(form in text for text in texts) >= 4, form


if __name__ == "__main__":
    if len(sys.argv) > 3:
        torch.set_default_device(sys.argv[3])
    outcomes = Counter()
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                outcomes[compare(seed, Path(folder))] += 1
            except Exception as error:
                outcomes["different"] += 1
                print(seed, traceback.format_exception_only(error)[-1].strip()[:200], flush=True)
    print(dict(outcomes))
