"""What the launcher does to an interpreter. ``amp.reset()`` leaves it in place."""

import atexit
import contextlib
import functools
import importlib
import os
import sys
from types import ModuleType

from amp_shim.launcher.finder import ApexFinder, after_import
from amp_shim.launcher.local_rank import PARSERS

# The variables that carry the launcher's options to each process.
CPU, SAVE_MEMORY = "AMP_SHIM_CPU", "AMP_SHIM_SAVE_MEMORY"


def activate() -> None:
    if ApexFinder not in sys.meta_path:
        _stand_in_for_apex()
    for variable, package in {CPU: "amp_shim.cpu", SAVE_MEMORY: "amp_shim.memory"}.items():
        if os.environ.get(variable):
            after_import("torch", functools.partial(_install, package))


def _install(package: str, _: ModuleType) -> None:
    importlib.import_module(package).install()


def _stand_in_for_apex() -> None:
    """Put the finder first in line, and forget any other apex that was imported before."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "apex"]:
        del sys.modules[name]
    sys.meta_path.insert(0, ApexFinder)
    atexit.register(_explain_without_torch)
    after_import("torch", _explain_with_torch)
    # Read now: a value that the script sets later does not come from a distributed launcher.
    if rank := os.environ.get("LOCAL_RANK"):
        for name, pass_rank in PARSERS.items():
            after_import(name, functools.partial(pass_rank, rank))


def _explain_without_torch() -> None:
    """For a program that dies before it imports torch, as one with a syntax error does."""
    error = getattr(sys, "last_value", None)
    if error is None or hasattr(sys, "ps1"):
        return
    # By its path, since the package around it needs torch.
    path = os.path.join(os.path.dirname(__file__), "notes.py")
    if note := importlib.import_module("runpy").run_path(path)["explain"](error):
        print(f"\n{note}", file=sys.__stderr__, flush=True)


def _explain_with_torch(_: ModuleType) -> None:
    # A child process may run in another environment, with a torch that is too old for us.
    with contextlib.suppress(ImportError):
        importlib.import_module("amp_shim.oom").watch()
        notes = importlib.import_module("amp_shim.launcher.notes")
        importlib.import_module("amp_shim.oom._fatal").register(notes.explain)
        importlib.import_module("amp_shim.launcher.notebook").explain_failed_cells()
        atexit.unregister(_explain_without_torch)
