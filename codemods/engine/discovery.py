"""From the paths that the user names to projects, their files and their settings."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from codemods.engine.excludes import Excludes
from codemods.engine.settings import Settings, SettingsFiles
from codemods.files.walk import Walker, repository_of
from codemods.findings import FileError
from codemods.program.project import Project

_MARKS_OF_A_TOP = (".gitignore", "LICENSE", "pyproject.toml", "requirements.txt", "setup.py")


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
        is_whole = repository_of(root) or root in map(_folder, named)
        own = walk if is_whole else partial(_around_packages, walk, named)
        for settings, group in targets.items():
            found.projects.append((Project(root, group, own), _overridden(settings, overrides)))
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
    folders = {path: _folder(path) for path in paths}
    roots = {folder: _root(folder) for folder in set(folders.values())}
    distinct = set(roots.values())
    named = defaultdict(list)
    for path, folder in folders.items():
        root = roots[folder]
        named[next((f for f in reversed(root.parents) if f in distinct), root)].append(path)
    return named


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _root(folder: Path) -> Path:
    """The repository around a folder: code there may share an ``initialize`` with code here."""
    if repository := repository_of(folder):
        return repository
    while os.path.isfile(folder / "__init__.py") and folder != folder.parent:
        folder = folder.parent
    return folder


def _around_packages(walk: Walker, named: Iterable[Path], root: Path) -> list[Path]:
    """The named packages, and whatever lies beside them and imports them.

    Many a project has an ``__init__.py`` at its top, and then its neighbours are other projects.
    """
    names = {path.relative_to(root).parts[0] for path in named}
    files = [file for name in sorted(names) for file in walk(root / name)]
    tops = {n for n in names if any(os.path.exists(root / n / mark) for mark in _MARKS_OF_A_TOP)}
    pending = [name for name in sorted(names - tops) if name.isidentifier()]
    beside: dict[str, list[Path]] = defaultdict(list)
    for file in walk(root) if pending else ():
        if (name := file.relative_to(root).parts[0]) not in names:
            beside[name].append(file)
    for package in pending:
        for name in [name for name in beside if any(_imports(f, package) for f in beside[name])]:
            files += beside.pop(name)
            pending.append(name.removesuffix(".py"))
    return files


def _imports(file: Path, package: str) -> bool:
    """By its text, which may be a notebook's."""
    pattern = rf"\b(?:from|import)[ \t]+(?:[\w., ]+,\s*)?{re.escape(package)}\b"
    with suppress(OSError):
        return bool(re.search(os.fsencode(pattern), file.read_bytes()))
    return False
