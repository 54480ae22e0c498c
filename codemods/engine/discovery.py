"""From the paths that the user names to projects, their files and their settings."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from codemods.engine.excludes import Excludes
from codemods.engine.settings import Settings, SettingsFiles
from codemods.files.walk import Walker, repository_of
from codemods.findings import FileError
from codemods.program.project import Project


class Discovery(NamedTuple):
    #: Files of one repository that have different settings are different projects.
    projects: list[tuple[Project, Settings]]
    errors: list[FileError]
    copies_of_apex: set[Path]


def projects(arguments: Iterable[Path]) -> list[Project]:
    return [project for project, _ in discover(arguments, {}).projects]


def discover(arguments: Iterable[Path], overrides: Mapping[str, Any]) -> Discovery:
    """``overrides`` are the fields of ``Settings`` that the command line gives."""
    found = Discovery([], [], set())
    files = SettingsFiles()
    seen: set[Path] = set()
    for root, named in _by_root(arguments).items():
        walk = Walker(root, named)
        excludes = Excludes(root, overrides.get("exclude", ()), files)
        targets: dict[Settings, list[Path]] = defaultdict(list)
        paths = (file for path in named for file in (walk(path) if path.is_dir() else [path]))
        for path in _distinct(paths, excludes, seen):
            nearest = files.above(path.parent)
            targets[nearest[0].settings if nearest else Settings()].append(path)
        for settings, group in targets.items():
            found.projects.append((Project(root, group, walk), _overridden(settings, overrides)))
        for folder, reason in walk.unreadable.items():
            if not excludes.hold_for(folder / "*"):
                found.errors.append(FileError(folder, f"cannot be listed: {reason}"))
        found.copies_of_apex.update(walk.copies_of_apex)
        found.copies_of_apex.update(
            f for p in named for f in (p, *p.parents) if excludes.is_apex(f)
        )
    return found


def _overridden(settings: Settings, overrides: Mapping[str, Any]) -> Settings:
    """``--ignore`` adds to the settings. ``--select`` and the rest replace them."""
    ignore = (*settings.ignore, *overrides.get("ignore", ()))
    return settings._replace(**{**overrides, "ignore": ignore})


def _distinct(paths: Iterable[Path], excludes: Excludes, seen: set[Path]) -> Iterator[Path]:
    """One path for each file, and not a link if there is a choice."""
    for is_link, path in sorted((os.path.islink(path), path) for path in paths):
        real = Path(os.path.realpath(path))
        if not (real in seen or excludes.hold_for(path) or (is_link and excludes.hold_for(real))):
            seen.add(real)
            yield path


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
    if repository := repository_of(folder):
        return repository
    while os.path.isfile(folder / "__init__.py") and folder != folder.parent:
        folder = folder.parent
    return folder
