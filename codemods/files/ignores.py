"""What git ignores. In a repository git is asked; elsewhere ``.gitignore`` files are read."""

from __future__ import annotations

import os
import subprocess
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

# A hook inherits these, and they would point git at another repository than the one asked about.
_REPOSITORY_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


class Patterns:
    """Patterns in the syntax of ``.gitignore``, for the paths below one folder."""

    def __init__(self, folder: Path, lines: Iterable[str]) -> None:
        from pathspec import GitIgnoreSpec

        self._folder = folder
        patterns: list[Any] = []  # Their class differs between versions of pathspec.
        for line in lines:
            with suppress(ValueError):  # Git, too, passes over a line that makes no sense.
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        self._spec = GitIgnoreSpec(patterns)

    def match(self, path: Path, is_folder: bool = False) -> bool | None:
        """True for a match, False for a negated one, else None."""
        if not path.is_relative_to(self._folder):
            return None
        name = path.relative_to(self._folder).as_posix()
        return self._spec.check_file(name + "/" * is_folder).include


class _Repository:
    def __init__(self, top: Path, listing: bytes) -> None:
        self._top = top
        self._visible: set[str] = set()
        for name in _composed(os.fsdecode(listing)).split("\0"):
            while name and name not in self._visible:
                self._visible.add(name)
                name = name.rpartition("/")[0]

    def hide(self, path: Path, is_folder: bool) -> bool:
        """Whether a file is ignored, or all that is in a folder."""
        return _composed(path.relative_to(self._top).as_posix()) not in self._visible

    def name(self, folder: Path) -> bool:
        """Whether a folder is itself ignored."""
        question = "check-ignore", "--no-index", "--quiet", f"./{folder.relative_to(self._top)}"
        return self.hide(folder, is_folder=True) and _git(self._top, *question) is not None


class _IgnoreFiles(NamedTuple):
    #: Nearest first.
    files: tuple[Patterns, ...]

    def hide(self, path: Path, is_folder: bool) -> bool:
        matches = (patterns.match(path, is_folder) for patterns in self.files)
        return next((match for match in matches if match is not None), False)

    def name(self, folder: Path) -> bool:
        return self.hide(folder, is_folder=True)


Ignores: TypeAlias = _Repository | _IgnoreFiles


def in_folder(folder: Path, outer: Ignores | None) -> Ignores:
    """What is ignored in a folder, given what is in the folder above."""
    if os.path.exists(folder / ".git"):
        listing = _git(folder, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
        if listing is not None:
            return _Repository(folder, listing)
        outer = _IgnoreFiles(_read(folder, ".git/info/exclude"))
    if isinstance(outer, _Repository):
        return outer
    return _IgnoreFiles((*_read(folder, ".gitignore"), *(outer.files if outer else ())))


def _git(top: Path, *arguments: str) -> bytes | None:
    """None if git is missing or fails."""
    environment = {k: v for k, v in os.environ.items() if k not in _REPOSITORY_VARIABLES}
    environment["GIT_CEILING_DIRECTORIES"] = str(top.parent)
    # A repository can name a program as its file monitor, and we run nothing of the project's.
    command = ["git", "-C", str(top), "-c", "core.fsmonitor=", *arguments]
    try:
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def _composed(name: str) -> str:
    """On macOS, git and the file system can spell an accented letter differently."""
    return unicodedata.normalize("NFC", name)


def _read(folder: Path, name: str) -> tuple[Patterns, ...]:
    with suppress(OSError):
        if os.path.isfile(folder / name):
            text = (folder / name).read_text("utf-8-sig", errors="surrogateescape")
            return (Patterns(folder, text.splitlines()),)
    return ()
