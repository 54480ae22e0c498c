"""The files that may be read, but are never reported on or changed, even when they are named."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from codemods.engine.settings import SettingsFile, SettingsFiles
from codemods.files.ignores import Patterns
from codemods.files.walk import is_copy_of_apex


class Excludes:
    def __init__(self, root: Path, given: Sequence[str], files: SettingsFiles) -> None:
        """``given`` are the patterns of the command line."""
        self._files = files
        self._given = [p for base in {Path.cwd(), root} for p in _patterns(base, given)]
        self._of_file = cache(_patterns_of_file)
        self.is_apex = cache(is_copy_of_apex)

    def hold_for(self, path: Path) -> bool:
        if any(map(self.is_apex, path.parents)):
            return True
        configured = (p for file in self._files.above(path.parent) for p in self._of_file(file))
        return any(patterns.match(path) for patterns in (*self._given, *configured))


def _patterns_of_file(file: SettingsFile) -> list[Patterns]:
    return _patterns(file.folder, file.settings.exclude)


def _patterns(base: Path, patterns: Sequence[str]) -> list[Patterns]:
    """Each pattern as git would read it from ``base``, and as the path that it may spell."""
    lines = [line for pattern in patterns for line in _readings(base, pattern)]
    if not lines:
        return []
    paths = (_as_path(base, line) for line in lines if line.startswith(("/", "~", "..")))
    paths_with_colon = (line for line in lines if os.path.splitdrive(line)[0])
    absolute = [*paths, *(os.path.splitdrive(line)[1] for line in paths_with_colon)]
    return [Patterns(base, lines), Patterns(Path(base.anchor), absolute)]


def _readings(base: Path, pattern: str) -> Iterator[str]:
    """To spare too much is the smaller harm, so a pattern means all that it plausibly could."""
    is_list = " " in pattern and not glob.glob(os.path.join(glob.escape(str(base)), pattern))
    for text in (pattern, *(re.split(r"(?<!\\) +", pattern) if is_list else ())):
        yield text
        with_slashes = re.sub(r"\\(?![ #!\[\]])|/+", "/", text)
        yield re.sub(r"(?:^|/)\.(?=/)|(?<=/)\.$", "", with_slashes)
        if "[" in text and os.path.exists(base / text):  # What a shell completes is no pattern.
            yield _escaped(text.removeprefix("./"))


def _as_path(base: Path, pattern: str) -> str:
    start = _escaped(f"/{base.relative_to(base.anchor).as_posix()}")
    return Path(os.path.normpath(os.path.join(start, os.path.expanduser(pattern)))).as_posix()


def _escaped(path: str) -> str:
    return re.sub(r"[*?\[\]]", r"\\\g<0>", path)
