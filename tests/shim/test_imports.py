import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

import amp_shim

APEX_AMP = [
    "_amp_state",
    "amp",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]


@pytest.mark.parametrize("name", [*APEX_AMP, "reset"])
def test_package_and_amp_module_agree(name):
    assert getattr(amp_shim, name) is getattr(amp_shim.amp, name)


@pytest.mark.parametrize("name", ["fp16_utils", "normalization", "optimizers", "parallel"])
def test_rest_of_apex_loads_on_first_use(name, monkeypatch):
    monkeypatch.delitem(vars(amp_shim), name, raising=False)
    assert getattr(amp_shim, name).__name__ == f"amp_shim.{name}"


def test_install_loads_on_first_use():
    assert amp_shim.install.__module__ == "amp_shim.launcher"
    assert not hasattr(amp_shim, "pyprof")


def test_star_import_binds_amp_and_spares_torchs_init():
    names = {"init": "torch.nn.init"}
    exec("from amp_shim import *", names)
    assert (names["amp"], names["init"]) == (amp_shim.amp, "torch.nn.init")


@pytest.mark.parametrize(
    ("function", "positional"),
    [
        (
            amp_shim.initialize,
            "models optimizers enabled opt_level cast_model_type patch_torch_functions "
            "keep_batchnorm_fp32 master_weights loss_scale cast_model_outputs num_losses "
            "verbosity min_loss_scale max_loss_scale",
        ),
        (amp_shim.scale_loss, "loss optimizers loss_id model delay_unscale delay_overflow_check"),
        (amp_shim.init, "enabled loss_scale enable_caching verbose allow_banned"),
    ],
)
def test_arguments_are_in_apexs_order(function, positional):
    parameters = inspect.signature(function).parameters.values()
    assert [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == positional.split()


@pytest.mark.parametrize(
    ("torch_source", "expected"),
    [
        (None, 'none is installed. Install it with `pip install "torch>=2.4"`'),
        ("__version__ = '2.3.1+cu121'", "but found 2.3.1+cu121. Install it with"),
        ("import its_missing_dependency", "No module named 'its_missing_dependency'"),
    ],
)
def test_import_without_a_suitable_torch(tmp_path, torch_source, expected):
    if torch_source is not None:
        (tmp_path / "torch.py").write_text(torch_source)
    catch = "try: import amp_shim\nexcept ImportError as error: print(error)"
    result = subprocess.run(
        [sys.executable, "-S", "-c", catch],  # -S hides the installed packages.
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(amp_shim.__file__).parents[1])},
        capture_output=True,
        text=True,
        check=True,
    )
    assert expected in result.stdout
