"""From the paths that the user names to projects, their files and their settings."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from codemods.engine.settings import Settings, SettingsFile, SettingsFiles
from codemods.files.walk import Patterns, Walker, is_apex_package
from codemods.findings import FileError
from codemods.program.project import Project


class Discovery(NamedTuple):
    #: Files of one repository that have different settings are different projects.
    projects: list[tuple[Project, Settings]]
    errors: list[FileError]


def projects(arguments: Iterable[Path]) -> list[Project]:
    return [project for project, _ in discover(arguments, {}).projects]


def discover(arguments: Iterable[Path], overrides: Mapping[str, Any]) -> Discovery:
    """``overrides`` are the fields of ``Settings`` that the command line gives."""
    found = Discovery([], [])
    files = SettingsFiles()
    seen: set[str] = set()
    for root, named in _by_root(arguments).items():
        walk = Walker(root, named)
        excludes = _Excludes(root, overrides.get("exclude", ()), files)
        targets: dict[Settings, list[Path]] = defaultdict(list)
        paths = (file for path in named for file in (walk(path) if path.is_dir() else [path]))
        for name, neighbours in groupby(_distinct(paths, excludes, seen), os.path.dirname):
            nearest = files.above(Path(name))
            targets[nearest[0].settings if nearest else _DEFAULTS] += neighbours
        for settings, group in targets.items():
            found.projects.append((Project(root, group, walk), _overridden(settings, overrides)))
        for folder, reason in walk.unreadable.items():
            if not excludes.hold_for(os.path.join(folder, "*")):
                found.errors.append(FileError(folder, f"cannot be listed: {reason}"))
    return found


_DEFAULTS = Settings()


def _overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """``--ignore`` adds to the settings. ``--select`` and the rest replace them."""
    ignore = (*settings.ignore, *overrides.get("ignore", ()))
    return settings._replace(**{**overrides, "ignore": ignore})


def _distinct(paths: Iterable[Path], excludes: _Excludes, seen: set[str]) -> list[Path]:
    """One path for each file, and not a link if there is a choice."""
    resolved = cache(os.path.realpath)
    kept = []
    named = ((str(path), path) for path in paths)
    wanted = ((os.path.islink(n), n, path) for n, path in named if not excludes.hold_for(n))
    for is_link, name, path in sorted(wanted):
        folder, base = os.path.split(name)
        real = os.path.realpath(name) if is_link else os.path.join(resolved(folder), base)
        if real not in seen and not (is_link and excludes.hold_for(real)):
            seen.add(real)
            kept.append(path)
    return kept


class _Excludes:
    """Files that may be read but are never reported on or changed, even when they are named."""

    def __init__(self, root: Path, patterns: Sequence[str], files: SettingsFiles) -> None:
        self._files = files
        bases = {Path.cwd(), root} if patterns else set()
        self._given = [_patterns(base, patterns) for base in bases]
        # What a shell completes, such as ../other/vendor, is a path and not a pattern.
        self._paths = {Path(os.path.abspath(text)) for text in patterns if os.path.exists(text)}
        self._by_file: dict[SettingsFile, Patterns] = {}
        self._by_folder: dict[str, list[Patterns] | None] = {}
        self._covered: dict[Path, bool] = {}

    def hold_for(self, path: str) -> bool:
        folder = os.path.dirname(path)
        if folder not in self._by_folder:
            self._by_folder[folder] = self._patterns_in(Path(folder))
        patterns = self._by_folder[folder]
        if patterns is None or (self._paths and Path(path) in self._paths):
            return True
        return any(p.verdict(path) for p in patterns)

    def _cover(self, folder: Path) -> bool:
        """Whether a folder is excluded as a whole."""
        if folder not in self._covered:
            parent = folder.parent
            is_below = parent != folder and self._cover(parent)
            self._covered[folder] = is_below or folder in self._paths or is_apex_package(folder)
        return self._covered[folder]

    def _patterns_in(self, folder: Path) -> list[Patterns] | None:
        """None if the whole folder is excluded."""
        if self._cover(folder):
            return None
        files = [file for file in self._files.above(folder) if file.settings.exclude]
        for file in files:
            if file not in self._by_file:
                self._by_file[file] = _patterns(file.folder, file.settings.exclude)
        return [*self._given, *(self._by_file[file] for file in files)]


def _patterns(folder: Path, lines: Iterable[str]) -> Patterns:
    return Patterns(folder, (line[1:] if line.startswith("./") else line for line in lines))


def _by_root(arguments: Iterable[Path]) -> dict[Path, list[Path]]:
    """A root inside another one joins it, so that a file is never in two projects."""
    paths = sorted({Path(os.path.abspath(argument)) for argument in arguments})
    folders = {path: path if path.is_dir() else path.parent for path in paths}
    roots = {folder: _root(folder) for folder in set(folders.values())}
    distinct = set(roots.values())
    named = defaultdict(list)
    for path, folder in folders.items():
        root = roots[folder]
        named[next((f for f in reversed(root.parents) if f in distinct), root)].append(path)
    return named


def _root(folder: Path) -> Path:
    """The repository around a folder: code there may share an ``initialize`` with code here."""
    for candidate in (folder, *folder.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    while os.path.isfile(folder / "__init__.py") and folder != folder.parent:
        folder = folder.parent
    return folder
