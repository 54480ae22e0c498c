"""AMP009: torch.cuda.amp becomes torch.amp, with the same arguments in effect."""

import warnings

import pytest

from tests.rules.projects import assert_rewritten, findings, migrate

REWRITTEN = {
    "imported names": (
        """
        from torch.cuda.amp import GradScaler, autocast as cast

        scaler = GradScaler(enabled=on)  # why
        with cast(enabled=False):
            pass
        """,
        """
        import torch

        scaler = torch.amp.GradScaler("cuda", enabled=on)  # why
        with torch.amp.autocast("cuda", enabled=False):
            pass
        """,
    ),
    "decorators": (
        """
        import torch as th
        from torch.cuda import amp

        @amp.custom_fwd(cast_inputs=th.float32)
        def forward(ctx): ...

        @amp.custom_bwd
        def backward(ctx): ...
        """,
        """
        import torch as th

        @th.amp.custom_fwd(cast_inputs=th.float32, device_type="cuda")
        def forward(ctx): ...

        @th.amp.custom_bwd(device_type="cuda")
        def backward(ctx): ...
        """,
    ),
    "layout and quotes": (
        """
        import torch

        scaler = torch.cuda.amp.GradScaler(
            init_scale=cfg['scale'],  # low
            enabled=on,
        )
        """,
        """
        import torch

        scaler = torch.amp.GradScaler(
            init_scale=cfg['scale'],  # low
            enabled=on,
            device='cuda',
        )
        """,
    ),
}
REPORTED = {
    "passed around": "import torch\ncontext = torch.cuda.amp.autocast\n",
    "hidden arguments": "import torch\ntorch.cuda.amp.autocast(**options)\n",
    "tested for": {
        "a.py": "import torch\ns = torch.cuda.amp.GradScaler()\n",
        "b.py": "import torch\nassert isinstance(s, torch.cuda.amp.GradScaler)\n",
    },
}
QUIET = {
    "fallback": """
        import torch
        try:
            s = torch.amp.GradScaler("cuda")
        except AttributeError:
            s = torch.cuda.amp.GradScaler()
    """,
    "key of a table": "import torch\nsavers[torch.cuda.amp.GradScaler] = save\n",
    "annotation": "from torch.cuda.amp import GradScaler\ndef f(s: 'GradScaler'): ...\n",
    "import that another file takes": {
        "compat.py": "import os\nfrom torch.cuda.amp import autocast\n",
        "train.py": "from compat import autocast\nautocast()\n",
    },
}


@pytest.mark.parametrize("name", REWRITTEN)
def test_rewritten(tmp_path, name):
    assert not assert_rewritten(tmp_path, *REWRITTEN[name], "AMP009", device_type="cpu").remaining


@pytest.mark.parametrize("name", REPORTED)
def test_reported(tmp_path, name):
    assert len(assert_rewritten(tmp_path, REPORTED[name], None, "AMP009").remaining) == 1


@pytest.mark.parametrize("name", QUIET)
def test_quiet(tmp_path, name):
    assert findings(tmp_path, QUIET[name], "AMP009") == []


@pytest.mark.parametrize(("target", "count"), [((2, 2), 0), ((2, 3), 1), ((2, 4), 2)])
def test_target_torch(tmp_path, target, count):
    text = "from torch.cuda import amp\namp.GradScaler()\namp.custom_bwd(f)\n"
    assert len(findings(tmp_path, text, "AMP009", target_torch=target)) == count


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
    assert built(migrate(tmp_path, before, "AMP009")[0]) == (state, False)
