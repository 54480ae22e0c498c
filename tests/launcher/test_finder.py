import pytest

# Shaped like what NVIDIA still ships: no amp, more optimizers, and helpers in its __init__.
REAL_APEX = {
    "site/apex/__init__.py": """
        from . import optimizers

        def check_version():
            return "checked"
    """,
    "site/apex/multi_tensor_apply/__init__.py": "applier = 'real'",
    "site/apex/contrib/__init__.py": "",
    "site/apex/contrib/optimizers/__init__.py": "FusedAdam = 'real'",
    "site/apex/contrib/kernels.py": "from apex import check_version",
    "site/apex/optimizers/__init__.py": """
        from .exotic import ExoticLamb
        FusedAdam = "real"
    """,
    "site/apex/optimizers/exotic.py": """
        from ..multi_tensor_apply import applier

        class ExoticLamb: ...
    """,
}


def test_apex_is_the_shim_even_beside_a_vendored_copy(project):
    project.write({"apex/__init__.py": "raise SystemExit(9)", "apex/amp/__init__.py": "1 / 0"})
    project.check("""
        import apex
        import apex.amp._amp_state
        import apex.parallel.distributed
        from apex import amp, fp16_utils
        from apex.amp import amp as inner
        from apex.amp._amp_state import _amp_state
        from apex.amp.scaler import LossScaler
        from apex.contrib.optimizers.fused_adam import FusedAdam as EarlyAdam
        from apex.normalization.fused_layer_norm import FusedLayerNorm
        from apex.parallel.LARC import LARC

        import amp_shim.fp16_utils, amp_shim.normalization, amp_shim.parallel

        assert amp is inner is apex.amp is amp_shim.amp
        assert _amp_state is apex.amp._amp_state is amp_shim._amp_state
        assert FusedLayerNorm is amp_shim.normalization.FusedLayerNorm
        assert EarlyAdam is amp_shim.contrib.optimizers.FusedAdam
        assert LARC is amp_shim.parallel.LARC.LARC
        assert fp16_utils is amp_shim.fp16_utils
        assert fp16_utils.__spec__.name == "amp_shim.fp16_utils"
        assert apex.optimizers.FusedAdam.__module__ == "amp_shim.optimizers.fused_adam"

        for statement, expected in [
            ("from apex.parallel import Reducer", "torch.distributed"),
            ("from apex.contrib import xentropy", "NVIDIA's source"),
            ("import apex.contrib.clip_grad", "torch.nn.utils.clip_grad_norm_"),
            ("import apex.parallel.multiproc", "torchrun"),
            ("import apex.amp.lists", "'apex.amp.lists': amp_shim stands in"),
        ]:
            try:
                exec(statement)
            except ImportError as error:
                assert expected in str(error), error
            else:
                raise AssertionError(statement)
    """)


@pytest.mark.parametrize(
    "files",
    [
        pytest.param({}, id="no other apex"),
        pytest.param({"site/apex/__init__.py": "import pyramid_is_absent"}, id="PyPI's apex"),
        pytest.param({"apex/README.md": "A clone of apex's repository."}, id="plain folder"),
    ],
)
def test_probes_and_missing_modules_need_no_torch(project, files):
    project.write(files)
    project.add_to_path("site")
    project.check("""
        import sys
        from importlib.util import find_spec

        assert find_spec("apex") and find_spec("apex.amp") and find_spec("apex.optimizers")
        assert find_spec("apex.transformer") is None
        import apex
        assert find_spec("apex") and not hasattr(apex, "mlp") and not hasattr(apex, "pyramid")

        for statement, name, replacement in [
            ("from apex import pyprof", "apex.pyprof", "torch.profiler"),
            ("from apex.apex.mlp import MLP", "apex.mlp", "torch.nn.Sequential"),
            ("import apex.unheard_of", "apex.unheard_of", "does not provide it."),
        ]:
            try:
                exec(statement)
            except ModuleNotFoundError as error:
                assert repr(name) in str(error) and replacement in str(error), error
            else:
                raise AssertionError(statement)
        assert "torch" not in sys.modules and "amp_shim" not in sys.modules
    """)


def test_the_rest_of_a_real_apex_stays_importable(project):
    project.write(REAL_APEX)
    project.add_to_path("site")
    project.check("""
        from apex import amp, multi_tensor_apply
        from apex.contrib import kernels
        from apex.optimizers import ExoticLamb, FusedAdam
        from apex.optimizers.exotic import ExoticLamb as by_full_path

        assert multi_tensor_apply.applier == "real"
        assert kernels.check_version() == "checked"
        assert ExoticLamb is by_full_path
        assert FusedAdam.__module__.startswith("amp_shim.") and amp.__name__ == "amp_shim.amp"
    """)


@pytest.mark.parametrize("built", [True, False])
def test_contrib_optimizers_are_a_real_apexs_if_it_has_their_kernels(project, built):
    project.write({**REAL_APEX, **({"site/fused_adam_cuda.py": ""} if built else {})})
    project.add_to_path("site")
    project.check(f"""
        from apex.contrib.optimizers import FusedAdam
        assert (FusedAdam == "real") is {built}
    """)


def test_multi_tensor_apply_can_be_imported_and_says_that_it_has_no_kernels(project):
    project.check("""
        import pytest
        from apex.multi_tensor_apply import multi_tensor_applier

        assert multi_tensor_applier.available is False
        with pytest.raises(RuntimeError, match="_foreach_"):
            multi_tensor_applier(None, None, [[]], 1.0)
    """)


@pytest.mark.parametrize(
    ("clone", "package", "checked_out"),
    [
        ("apex/apex", "apex.apex", True),
        ("apex/apex", "apex.apex", False),
        ("third_party/apex/apex", "third_party.apex.apex", False),
        ("lib/apex", "lib.apex", True),
    ],
)
def test_a_clone_inside_the_project_gives_the_shim(project, clone, package, checked_out):
    names = ["__init__.py", "amp/__init__.py", "amp/handle.py", "parallel/__init__.py"]
    files = {f"{clone}/{name}": "raise SystemExit('the clone ran')" for name in names}
    project.write(files if checked_out else {f"{clone}/../README.md": ""})
    project.check(f"""
        from {package.rpartition(".")[0]} import apex
        import {package}.amp._amp_state
        from {package} import amp
        from {package}.parallel.LARC import LARC
        from {package}.parallel import DistributedDataParallel

        import amp_shim, apex as plain

        assert apex is plain and amp is apex.amp is {package}.amp is amp_shim.amp
        assert amp._amp_state is amp_shim._amp_state
        assert DistributedDataParallel is amp_shim.parallel.DistributedDataParallel
        assert LARC is amp_shim.parallel.LARC.LARC
    """)


def test_another_module_called_apex_is_left_alone(project):
    project.write({"agents/apex/__init__.py": "", "agents/apex/amp.py": "kind = 'own'"})
    project.check("from agents.apex.amp import kind; assert kind == 'own'")


def test_metadata_has_apex_except_in_a_given_folder(project):
    project.check("""
        import sys
        from importlib import metadata

        assert metadata.version("apex") == metadata.version("Apex") == "0.1"
        assert metadata.packages_distributions()["apex"] == ["apex"]
        assert metadata.entry_points(group="console_scripts")
        assert not list(metadata.distributions(name="apex", path=list(sys.path)))
        assert not list(metadata.distributions(name="apex-extras"))
        assert "torch" not in sys.modules
    """)


def test_an_existing_sitecustomize_still_runs(project):
    project.write({"site/sitecustomize.py": "import builtins; builtins.runs = [__file__]"})
    project.add_to_path("site")
    project.check("""
        import sitecustomize, apex

        assert runs == [sitecustomize.__file__] and "amp_shim" in apex.__file__
    """)


def test_install_replaces_an_imported_apex_here_and_in_children(project):
    project.write({"apex/__init__.py": ""})
    project.write(
        {
            "notebook.py": """
                import os, subprocess, sys
                import apex as vendored
                import amp_shim

                assert sys.modules["apex"] is vendored
                amp_shim.install()
                state = os.environ["PYTHONPATH"], list(sys.meta_path)
                amp_shim.install()
                assert state == (os.environ["PYTHONPATH"], sys.meta_path)

                from apex import amp
                assert amp is amp_shim.amp
                child = "import apex; assert 'amp_shim' in apex.__file__"
                subprocess.run([sys.executable, "-c", child], check=True)
            """
        }
    )
    result = project.python("notebook.py")
    assert result.returncode == 0, result.stderr
