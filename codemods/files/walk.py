"""Which files below a folder are the project's own code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from codemods.files.ignores import Ignores, in_folder

SUFFIXES = (".py", ".pyw", ".ipynb")
_INSTALLED = frozenset({"__pycache__", "dist-packages", "node_modules", "site-packages"})
_SHEBANG = re.compile(
    rb"(?:\xef\xbb\xbf)?#!(?:[^\n]*[/ \t])?(?:python[\d.]*|uv run|torchrun)(?:\s|$)"
)
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class Walker:
    """Lists the code below folders of ``root``, but for what is ignored, hidden or installed.

    The way to a path in ``named`` is always open: the user has asked for that one.
    """

    def __init__(self, root: Path, named: Iterable[Path]) -> None:
        self._root = root
        self._open = {folder for path in named for folder in (path, *path.parents)}
        self._listed: dict[Path, list[Path]] = {}
        self._ignores: dict[Path, Ignores] = {}
        #: Folders that could not be listed, with the reason.
        self.unreadable: dict[Path, str] = {}
        #: The copies of apex that were passed over.
        self.copies_of_apex: set[Path] = set()

    def __call__(self, folder: Path) -> list[Path]:
        if folder not in self._listed:
            self._listed[folder] = list(self._walk(folder))
        return self._listed[folder]

    def _walk(self, top: Path) -> Iterator[Path]:
        stack = [top]
        while stack:
            folder = stack.pop()
            ignores = self._ignores_in(folder)
            for entry in self._entries(folder):
                path = folder / entry.name
                if entry.is_dir(follow_symlinks=False):
                    if path in self._open or not self._is_skipped(path, ignores):
                        stack.append(path)
                elif _is_code(entry) and not ignores.hide(path, is_folder=False):
                    yield path

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return list(entries)
        except OSError as error:
            self.unreadable[folder] = str(error.strerror)
            return []

    def _ignores_in(self, folder: Path) -> Ignores:
        if folder not in self._ignores:
            outer = None if folder == self._root else self._ignores_in(folder.parent)
            if outer and folder in self._open and outer.name(folder):
                outer = None  # They would hide all that the user asked for.
            self._ignores[folder] = in_folder(folder, outer)
        return self._ignores[folder]

    def _is_skipped(self, folder: Path, ignores: Ignores) -> bool:
        if (
            folder.name.startswith(".")
            or folder.name in _INSTALLED
            or ignores.hide(folder, is_folder=True)
            or any(os.path.exists(folder / mark) for mark in _MARKS_OF_AN_ENVIRONMENT)
        ):
            return True
        if is_copy_of_apex(folder):
            self.copies_of_apex.add(folder)
        return folder in self.copies_of_apex


def _is_code(entry: os.DirEntry[str]) -> bool:
    """Names with a leading dot are editors' locks and the metadata that macOS leaves."""
    name = entry.name.lower()
    if name.startswith(".") or ("." in name and not name.endswith(SUFFIXES)):
        return False
    is_file = os.path.isfile(entry) if entry.is_symlink() else entry.is_file()
    return is_file and ("." in name or _has_shebang(entry))


def _has_shebang(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError), open(entry, "rb", buffering=0) as file:
        return bool(_SHEBANG.match(file.read(256)))
    return False


def repository_of(folder: Path) -> Path | None:
    return next((f for f in (folder, *folder.parents) if os.path.exists(f / ".git")), None)


def is_apex_package(folder: Path) -> bool:
    """Whether a folder is NVIDIA's package, which is a library even inside a project."""
    parts = ("amp", "multi_tensor_apply", "fp16_utils", "normalization")
    return folder.name == "apex" and any(os.path.isdir(folder / part) for part in parts)


def is_copy_of_apex(folder: Path) -> bool:
    """Whether a folder is that package, or its whole repository under any name."""
    if os.path.isdir(folder / "apex") and is_apex_package(folder / "apex"):
        for name in ("setup.py", "pyproject.toml", "setup.cfg"):
            with suppress(OSError):
                text = (folder / name).read_bytes() if (folder / name).is_file() else b""
                if re.search(rb"""\bname\s*=\s*["']?(?:nvidia[-_])?apex["'\r\n]""", text):
                    return True
        return folder.name in ("apex", "apex-master", "apex-main") and (folder / "csrc").is_dir()
    return is_apex_package(folder)
