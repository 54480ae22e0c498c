"""What each interpreter does as it starts: guard the user's files, and wait for torch.

It is loaded by its path, also where there is no torch, so it imports only the standard library.
"""

import importlib
import importlib.util
import json
import os
import random
import shutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_CHECKPOINTS = (".bin", ".ckpt", ".pt", ".pth", ".pth.tar", ".safetensors")


def start() -> None:
    settings = json.loads(os.environ["AMP_SHIM_RECORD"])
    random.seed(settings["seed"])
    guard = Guard(settings["project"], settings["private"], settings["changed"], settings["start"])
    sys.path[:] = map(guard.in_sandbox, sys.path)  # Editable installs name the project.
    sys.addaudithook(guard)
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
            load(module)
            if name == "torch":
                importlib.import_module("amp_shim")
            elif self in sys.meta_path:
                sys.meta_path.remove(self)
                importlib.import_module("amp_shim.recording.hooks").install(self._settings)

        spec.loader.exec_module = load_then_record  # type: ignore[method-assign]
        return spec


class Guard:
    """An audit hook that keeps Python's writes from the project, and from checkpoints elsewhere.

    ``private`` lists the folders in which writing is harmless. The first stands for the project.
    A checkpoint is the user's if it was written before the time ``start``.
    """

    def __init__(self, project: str, private: list[str], changed: list[str], start: float) -> None:
        self._start = start
        self._project = project
        self._private = private
        self._originals = {os.path.join(project, name) for name in changed}

    def in_sandbox(self, path: str) -> str:
        if not _inside(path, self._project):
            return path
        return self._private[0] + path.removeprefix(self._project)

    def __call__(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
            self._before_write(args[0], keep=not args[2] & os.O_TRUNC)
        elif event == "torch.save":
            self._before_write(args[0], keep=False)
            self._keep_checkpoint(os.path.realpath(os.fsdecode(args[0])), is_known=True)
        elif event == "os.truncate":
            self._before_write(args[0], keep=True)
        elif event == "os.rename":
            self._before_removal(args[0])
            self._before_removal(args[1])
        elif event == "shutil.rmtree" or (event == "os.remove" and args[1] == -1):
            self._before_removal(args[0])
        elif event == "exec":
            self._before_running(getattr(args[0], "co_filename", ""))

    def _before_write(self, file: Any, keep: bool) -> None:
        if isinstance(file, int):
            return
        path = self._keep_project(file)
        target = os.path.realpath(path)
        if not (self._is_private(path) or keep):  # Data sets are often mapped for update.
            self._keep_checkpoint(target)
        if self._is_private(path) and os.path.isfile(target) and not self._is_private(target):
            # The link gives way to a file, in one move because ranks may race for it.
            temporary = f"{path}.{os.getpid()}"
            shutil.copyfile(target if keep else os.devnull, temporary)
            os.replace(temporary, path)

    def _before_removal(self, file: Any) -> None:
        path = self._keep_project(file)
        if not (self._is_private(path) or os.path.islink(path)):
            self._keep_checkpoint(path)
            for folder, _, names in os.walk(path):
                for name in names:
                    self._keep_checkpoint(os.path.join(folder, name))

    def _keep_project(self, file: Any) -> str:
        """Refuse to change an entry of the user's own. Return its path, with folders resolved."""
        named = os.path.abspath(os.fsdecode(file))
        folder, name = os.path.split(os.fsdecode(file))
        path = os.path.join(os.path.realpath(folder), name)
        in_project = any(_inside(each, self._project) for each in (named, path))
        is_users = (in_project or self._is_private(named)) and not self._is_private(path)
        if is_users and (os.path.isfile(path) or os.path.isdir(path)):
            raise _refusal(path)
        return path

    def _keep_checkpoint(self, path: str, is_known: bool = False) -> None:
        is_checkpoint = (is_known or path.endswith(_CHECKPOINTS)) and os.path.isfile(path)
        if is_checkpoint and not self._is_private(path) and os.path.getmtime(path) < self._start:
            raise _refusal(path)

    def _before_running(self, file: str) -> None:
        if file in self._originals and not self._is_private(file):
            raise RuntimeError(
                f"amp-migrate verify cannot replace {file}, which the command reaches by its "
                "absolute path. Use a path relative to the current folder."
            )

    def _is_private(self, path: str) -> bool:
        return any(_inside(path, folder) for folder in self._private)


def _refusal(path: str) -> PermissionError:
    return PermissionError(
        f"amp-migrate verify does not let the command change {path}. "
        "Send the command's output to a new folder."
    )


def _inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder + os.sep)
