"""AMP009: torch.cuda.amp becomes torch.amp, with the same arguments in effect."""

import warnings

import pytest

from tests import harness


@pytest.mark.parametrize(("target", "count"), [((2, 2), 0), ((2, 3), 1), ((2, 4), 2)])
def test_target_torch(tmp_path, target, count):
    text = "from torch.cuda import amp\namp.GradScaler()\namp.custom_bwd(f)\n"
    assert len(harness.check(tmp_path, {"train.py": text}, "AMP009", target_torch=target)) == count


@pytest.mark.parametrize(
    "call",
    [
        "autocast()",
        "autocast(1 > 2)",
        "autocast(False, torch.bfloat16, False)",
        "GradScaler(128.0, 4.0, growth_interval=7)",
        "GradScaler(**{'backoff_factor': 0.25})",
    ],
)
def test_the_new_call_builds_the_same_object(tmp_path, monkeypatch, call):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)

    def built(text):
        namespace = {}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            exec(text, namespace)
        return vars(namespace["x"]), any(w.category is FutureWarning for w in caught)

    before = f"import torch\nx = torch.cuda.amp.{call}\n"
    state, warns = built(before)
    assert warns
    assert built(harness.fix(tmp_path, {"a.py": before}, "AMP009").files["a.py"]) == (state, False)
