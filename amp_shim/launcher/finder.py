"""The import hook that answers for ``apex``, and that acts once other modules have loaded."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PROVIDED = ("amp", "fp16_utils", "normalization", "optimizers", "parallel")
# Ours are only parts of these, so an installed apex comes first.
_PARTLY_PROVIDED = ("contrib", "multi_tensor_apply")
# apex still ships these two, with more in them than we provide.
_STILL_IN_APEX = ("normalization", "optimizers")
# apex.amp was a package. Scripts import the same few names from these modules in it.
_AMP_MODULES = ("_amp_state", "amp", "frontend", "handle")
# A real apex's own `optimizers` is imported as `apex._own_optimizers`, at the same depth, so that
# its relative imports still work.
_OWN = "_own_"
# Every release of NVIDIA's apex has one of these.
_MARKS = ("amp/handle.py", "multi_tensor_apply/multi_tensor_apply.py")

# NVIDIA's apex has always had this version.
_METADATA = {
    "METADATA": "Metadata-Version: 2.1\nName: apex\nVersion: 0.1\nSummary: amp_shim's stand-in\n",
    "top_level.txt": "apex\n",
}

_REPLACEMENTS = {
    "RNN": "torch.nn.LSTM, GRU or RNN",
    "amp": "the functions of apex.amp itself",
    "contrib": "the matching operator in torch, or an apex built from NVIDIA's source",
    "contrib.clip_grad": "torch.nn.utils.clip_grad_norm_",
    "fp16_utils": "apex.amp.initialize with opt_level='O2'",
    "fused_dense": "torch.nn.Linear",
    "mlp": "torch.nn.Sequential with torch.nn.Linear layers",
    "normalization": "FusedLayerNorm or FusedRMSNorm",
    "optimizers": "torch.optim, or one of the five Fused optimizers",
    "parallel": "torch.distributed",
    "parallel.multiproc": "torchrun",
    "pyprof": "torch.profiler",
    "reparameterization": "torch.nn.utils.parametrizations.weight_norm",
    "transformer": "Megatron Core, or torch.distributed.tensor.parallel",
}


_after_import: dict[str, list[Callable[[ModuleType], None]]] = {}


def after_import(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` with the module once it has been imported, which may be now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _after_import.setdefault(name, []).append(action)


class ApexFinder:
    """Finds ``apex``: our modules first, then whatever else an installed apex has."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if name in _after_import:
            return _spec_with_action(name, path)
        if name == "amp_shim":  # It may have been on the path only in the launcher's own folder.
            return PathFinder.find_spec(name, [os.path.dirname(_PACKAGE_FOLDER)])
        if name == "apex":
            return _root_spec()
        if (alias := _name_outside_clone(name, path)) is not None:
            exists = alias == "apex" or importlib.import_module("importlib.util").find_spec(alias)
            spec, inner = _alias_spec(name, alias) if exists else None, alias.partition(".")[2]
        elif package == "apex":
            spec = _submodule_spec(inner, path)
        elif package == "amp_shim" and "apex." + inner.rpartition(".")[0] in sys.modules:
            # `from apex.parallel import Missing` looks for a module under the package's true name.
            spec = _ask_others(name, path)
        else:
            return None
        # importlib.util.find_spec is a question, whose answer is None. Only an import fails.
        if spec is None and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise _not_provided(inner)
        return spec

    @staticmethod
    def find_distributions(context: object = None) -> list[object]:
        """Answer ``importlib.metadata``. pip asks about particular folders, and is told nothing."""
        name, path = getattr(context, "name", None), getattr(context, "path", sys.path)
        return [_distribution()] if (name or "apex").lower() == "apex" and path is sys.path else []


def _distribution() -> object:
    from importlib.metadata import Distribution
    from pathlib import Path

    class Apex(Distribution):
        def read_text(self, filename: str) -> str | None:
            return _METADATA.get(filename)

        def locate_file(self, path: str | os.PathLike[str]) -> Path:
            return Path(_PACKAGE_FOLDER).parent / path

    return Apex()


def _ask_others(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    for finder in sys.meta_path:
        if finder is not ApexFinder and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path)
            if spec is not None:
                return spec
    return None


def _not_provided(inner: str) -> ModuleNotFoundError:
    message = (
        f"No module named 'apex.{inner}': amp_shim stands in for apex and does not provide it."
    )
    if known := [key for key in _REPLACEMENTS if f"{inner}.".startswith(f"{key}.")]:
        message += f" The usual replacement is {_REPLACEMENTS[max(known, key=len)]}."
    # Under its full name, `from apex import X` would swallow this error and raise a plain one.
    return ModuleNotFoundError(message, name="apex")


def _root_spec() -> ModuleSpec:
    origin = os.path.join(_PACKAGE_FOLDER, "__init__.py")
    spec = ModuleSpec("apex", _RootLoader(), origin=origin, is_package=True)  # type: ignore[arg-type]
    spec.has_location = True
    if other := _ask_others("apex", None):
        spec.submodule_search_locations = _package_folders(other.submodule_search_locations or [])
    return spec


def _package_folders(folders: Iterable[str]) -> list[str]:
    """A clone of apex's repository has the package one level down."""
    return [below if os.path.isdir(below := os.path.join(f, "apex")) else f for f in folders]


def _name_outside_clone(name: str, path: Sequence[str] | None) -> str | None:
    """``apex.amp`` for ``third_party.apex.apex.amp``, and so on, in a project with a copy."""
    parts = name.split(".")
    if "apex" not in parts[1:]:
        return None
    last = max(index for index, part in enumerate(parts) if part == "apex")
    if last < len(parts) - 1:
        package = sys.modules.get(".".join(parts[: last + 1]))
        return ".".join(parts[last:]) if getattr(package, "__name__", "") == "apex" else None
    # The clone may be a submodule that was never checked out. Otherwise, know apex by its files.
    marks = (os.path.join(folder, "apex", mark) for folder in path or () for mark in _MARKS)
    return "apex" if parts[-2] == "apex" or any(map(os.path.exists, marks)) else None


def _submodule_spec(inner: str, path: Sequence[str] | None) -> ModuleSpec | None:
    name, (top, *below) = f"apex.{inner}", inner.split(".")
    if top.startswith(_OWN) and not below:
        return _own_package_spec(name, top.removeprefix(_OWN))
    if top in _PARTLY_PROVIDED:
        return _partly_provided_spec(inner, path)
    if top not in _PROVIDED:
        return _ask_others(name, path)
    if (ours := _our_spec(inner)) is None and _own_source(inner) is not None:
        return _alias_spec(name, f"apex.{_OWN}{inner}")
    return ours


def _partly_provided_spec(inner: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """An installed apex's module, unless that lacks its kernels, and otherwise ours."""
    is_ours = any(folder.startswith(_PACKAGE_FOLDER + os.sep) for folder in path or ())
    cannot_run = inner == "contrib.optimizers" and _ask_others("fused_adam_cuda", None) is None
    theirs = None if is_ours or cannot_run else _ask_others(f"apex.{inner}", path)
    return theirs or _our_spec(inner)


def _our_spec(inner: str) -> ModuleSpec | None:
    ours = os.path.join(_PACKAGE_FOLDER, *inner.split("."))
    if os.path.isfile(f"{ours}.py") or os.path.isfile(os.path.join(ours, "__init__.py")):
        return _alias_spec(f"apex.{inner}", f"amp_shim.{inner}")
    return None


def _alias_spec(name: str, target: str) -> ModuleSpec:
    return ModuleSpec(name, _AliasLoader(), loader_state=target)  # type: ignore[arg-type]


def _own_package_spec(name: str, top: str) -> ModuleSpec | None:
    from importlib.util import spec_from_file_location

    source = _own_source(top)
    return None if source is None else spec_from_file_location(name, source)


def _own_source(inner: str) -> str | None:
    """The file of ``apex.<inner>`` in an installed apex, where that may add to ours."""
    if inner and inner.partition(".")[0] not in _STILL_IN_APEX:
        return None
    for folder in getattr(sys.modules.get("apex"), "__path__", []):
        base = os.path.join(folder, *inner.split("."))
        for source in (os.path.join(base, "__init__.py"), f"{base}.py"):
            if os.path.isfile(source):
                return source
    return None


def _own_code_naming(inner: str, attribute: str) -> bytes | None:
    """That file's code, if it mentions ``attribute``. A mere probe must not run another's code."""
    source = _own_source(inner)
    if source is None or attribute.startswith("__"):
        return None
    with open(source, "rb") as file:
        code = file.read()
    return code if attribute.encode() in code else None


class _Loader:
    def create_module(self, spec: ModuleSpec) -> None:
        return None


class _RootLoader(_Loader):
    """Makes ``apex`` itself. Submodules load on first use, so that a probe costs nothing."""

    def exec_module(self, module: ModuleType) -> None:
        has_run = False

        def attribute(name: str) -> object:
            nonlocal has_run
            if name in (*_PROVIDED, *_PARTLY_PROVIDED, "apex") or _ask_others(
                f"apex.{name}", module.__path__
            ):
                return importlib.import_module(f"apex.{name}")
            # A real apex's remaining modules import helpers from its __init__.
            if not has_run and (code := _own_code_naming("", name)):
                has_run = True
                with contextlib.suppress(ImportError):  # PyPI's unrelated apex does not import.
                    exec(compile(code, _own_source("") or "", "exec"), vars(module))
                return getattr(module, name)
            raise AttributeError(f"module 'apex', which is amp_shim, has no attribute {name!r}")

        vars(module).update(__getattr__=attribute, __all__=list(_PROVIDED))


class _AliasLoader(_Loader):
    """Files a module under a second name, so that there is one copy of its state and classes."""

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        target = sys.modules[module.__name__] = importlib.import_module(
            module.__spec__.loader_state
        )
        inner = module.__name__.removeprefix("apex.")
        if target.__name__ == "amp_shim.amp":
            _make_amp_a_package(target, module.__name__)
        elif target.__name__.startswith("amp_shim.") and _own_source(inner):
            _fall_back_on_own(target, inner)


def _make_amp_a_package(amp: ModuleType, name: str) -> None:
    # Filed ahead of time: importing `apex.amp._amp_state` would replace the object of that name.
    sys.modules.update({f"{name}.{inner}": amp for inner in _AMP_MODULES})
    vars(amp)["__path__"] = []
    # Checkpoints of an FP16_Optimizer hold an instance of this class.
    scaler = sys.modules["apex.amp.scaler"] = ModuleType("apex.amp.scaler")
    states = importlib.import_module("amp_shim.fp16_utils._scaler_state")
    vars(scaler)["LossScaler"] = states.PickledScaler


def _fall_back_on_own(ours: ModuleType, inner: str) -> None:
    def attribute(name: str) -> object:
        # A submodule is left to the import system, which asks us again.
        if _own_code_naming(inner, name) and not _own_source(f"{inner}.{name}"):
            return getattr(importlib.import_module(f"apex.{_OWN}{inner}"), name)
        raise AttributeError(f"module {ours.__name__!r} has no attribute {name!r}")

    vars(ours)["__getattr__"] = attribute


def _spec_with_action(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The module's usual spec, whose loader also does what ``after_import`` was given."""
    spec = _ask_others(name, path)
    if spec is None or spec.loader is None or spec.origin is None:
        return spec
    load = spec.loader.exec_module

    def load_then_act(module: ModuleType) -> None:
        load(module)
        for action in _after_import.pop(module.__name__, []):
            action(module)

    spec.loader.exec_module = load_then_act  # type: ignore[method-assign]
    return spec
