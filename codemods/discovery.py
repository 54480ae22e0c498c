"""From the paths that the user names to projects and their files."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from codemods.analysis.project import Project, is_apex_package


def projects(arguments: Iterable[Path]) -> list[Project]:
    targets: dict[Path, set[Path]] = defaultdict(set)
    for argument in arguments:
        path = Path(os.path.abspath(argument))
        targets[_root(path)].update(walk(path) if path.is_dir() else [path])
    return [Project(root, files, walk) for root, files in targets.items()]


def walk(root: Path) -> Iterator[Path]:
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = [name for name in subfolders if not _is_foreign(Path(folder, name))]
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _is_foreign(folder: Path) -> bool:
    return folder.name[0] == "." or (folder / "pyvenv.cfg").is_file() or is_apex_package(folder)


def _root(path: Path) -> Path:
    """The repository around a path: code there may share an ``initialize`` with code here."""
    folder = path if path.is_dir() else path.parent
    for candidate in (folder, *folder.parents):
        if (candidate / ".git").exists():
            return candidate
    while (folder / "__init__.py").is_file() and folder != folder.parent:
        folder = folder.parent
    return folder
