"""What each interpreter does as it starts: watch files and lines, and wait for torch.

It is loaded by its path, also where there is no torch, so it imports only the standard library.
"""

import importlib
import importlib.util
import json
import os
import random
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def start() -> None:
    settings = json.loads(os.environ["AMP_SHIM_RECORD"])
    random.seed(settings["seed"])
    for name in ("files.py", "coverage.py"):
        runpy.run_path(os.path.join(os.path.dirname(__file__), name))["install"](settings)
    sys.meta_path.insert(0, RecordAfterImport(settings))


class RecordAfterImport:
    """Starts the recorder once both torch and amp_shim have loaded, in either order."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._asking = False

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in ("torch", "amp_shim") or self._asking:
            return None
        self._asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._asking = False
        if spec is None or spec.loader is None or spec.origin is None:
            return spec
        load = spec.loader.exec_module

        def load_then_record(module: ModuleType) -> None:
            tracer = sys.gettrace()
            sys.settrace(None)  # Tracing would double the time that torch takes to load.
            try:
                load(module)
            finally:
                sys.settrace(tracer)
            if name == "torch":
                importlib.import_module("amp_shim")
            elif self in sys.meta_path:
                sys.meta_path.remove(self)
                importlib.import_module("amp_shim.recording.hooks").install(self._settings)

        spec.loader.exec_module = load_then_record  # type: ignore[method-assign]
        return spec
