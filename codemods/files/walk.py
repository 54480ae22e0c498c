"""Which files below a folder are the project's own code."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

SUFFIXES = (".py", ".pyw", ".ipynb")
_INSTALLED = frozenset({"__pycache__", "dist-packages", "node_modules", "site-packages"})
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_WORD = re.compile(r"[\w.-]+")


class Patterns:
    """Patterns in the syntax of ``.gitignore``, for the paths below one folder."""

    def __init__(self, folder: Path, lines: Iterable[str]) -> None:
        self._prefix = os.path.join(folder, "")
        self._lines = [(_needed_word(line), line) for line in lines if line and line[0] != "#"]

    def verdict(self, path: str) -> bool | None:
        """True for a match, False for a negated one, else None. A folder ends in a slash."""
        if not path.startswith(self._prefix):
            return None
        name = path[len(self._prefix) :]
        # A usual file has a hundred lines, of which one or two could match a given path.
        lines = [line for word, line in self._lines if word in name]
        return _spec(*lines).check_file(name).include if lines else None


def _needed_word(line: str) -> str:
    """Some text that is in every path which a pattern matches."""
    return max(_WORD.findall(line.partition("[")[0]), key=len, default="")


@cache
def _spec(*lines: str) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    patterns: list[Any] = []  # Their class differs between versions of pathspec.
    for line in lines:
        with suppress(ValueError):  # Git, too, passes over a line that makes no sense.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(patterns)


#: The ignore files that hold in a folder, nearest first.
_Ignores: TypeAlias = tuple[Patterns, ...]


class Walker:
    """Lists the code below folders of ``root``, but for what is ignored, hidden or installed.

    The way to a path in ``named`` is always open: the user has asked for that one.
    """

    def __init__(self, root: Path, named: Iterable[Path]) -> None:
        self._root = root
        self._open = {str(folder) for path in named for folder in (path, *path.parents)}
        self._listed: dict[Path, list[Path]] = {}
        #: Folders that could not be listed, with the reason.
        self.unreadable: dict[Path, str] = {}

    def __call__(self, folder: Path) -> list[Path]:
        if folder not in self._listed:
            self._listed[folder] = list(self._walk(folder))
        return self._listed[folder]

    def _walk(self, top: Path) -> Iterator[Path]:
        stack = [(top, self._ignores_in(top))]
        while stack:
            folder, ignores = stack.pop()
            for entry in self._entries(folder):
                if entry.is_dir(follow_symlinks=False):
                    subfolder = folder / entry.name
                    if entry.path in self._open or not _is_skipped(subfolder, ignores):
                        stack.append((subfolder, self._entering(subfolder, ignores)))
                elif _is_code(entry) and not _is_ignored(entry.path, ignores):
                    yield folder / entry.name

    def _entries(self, folder: Path) -> list[os.DirEntry[str]]:
        try:
            with os.scandir(folder) as entries:
                return list(entries)
        except OSError as error:
            self.unreadable[folder] = str(error.strerror)
            return []

    def _ignores_in(self, folder: Path) -> _Ignores:
        if folder != self._root:
            return self._entering(folder, self._ignores_in(folder.parent))
        return (*_read(folder, ".gitignore"), *_read(folder, ".git/info/exclude"))

    def _entering(self, folder: Path, outer: _Ignores) -> _Ignores:
        if str(folder) in self._open and _is_ignored(os.path.join(folder, ""), outer):
            outer = ()  # They would hide all that the user asked for.
        return (*_read(folder, ".gitignore"), *outer)


def _is_code(entry: os.DirEntry[str]) -> bool:
    """Names with a leading dot are editors' locks and the metadata that macOS leaves."""
    if not entry.name.endswith(SUFFIXES) or entry.name.startswith("."):
        return False
    return os.path.isfile(entry) if entry.is_symlink() else entry.is_file()


def _is_skipped(folder: Path, ignores: _Ignores) -> bool:
    return (
        folder.name.startswith(".")
        or folder.name in _INSTALLED
        or _is_ignored(os.path.join(folder, ""), ignores)
        or any(os.path.exists(os.path.join(folder, mark)) for mark in _MARKS_OF_AN_ENVIRONMENT)
        or is_apex_package(folder)
    )


def _is_ignored(path: str, ignores: _Ignores) -> bool:
    for patterns in ignores:
        if (verdict := patterns.verdict(path)) is not None:
            return verdict
    return False


def _read(folder: Path, name: str) -> _Ignores:
    path = os.path.join(folder, name)
    with suppress(OSError):
        if os.path.isfile(path):
            text = Path(path).read_text("utf-8-sig", errors="surrogateescape")
            return (Patterns(folder, text.splitlines()),)
    return ()


def is_apex_package(folder: Path) -> bool:
    """Whether a folder is a copy of NVIDIA's apex, which is a library even inside a project."""
    parts = ("amp", "multi_tensor_apply", "fp16_utils", "normalization")
    return folder.name == "apex" and any(os.path.isdir(folder / part) for part in parts)
