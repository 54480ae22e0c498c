"""Sort the files that use amp into groups that share an ``initialize``.

amp's state is global to a process, so a group is migrated as a whole or not at all.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from codemods.findings import FileError
from codemods.migration.imports.uses import AmpFile, scan
from codemods.program.program import Program
from codemods.program.project import Project

#: A file that uses amp holds one of these.
TRIGGERS = ("apex", "amp_shim", "scale_loss", "amp.", " amp")


@dataclass(eq=False)
class Group:
    files: list[AmpFile]
    #: Every file that can be in one process with them.
    paths: set[Path]

    @property
    def main(self) -> AmpFile:
        """The file that the group is reported under: a script that calls ``initialize``."""
        return min(self.files, key=lambda f: (not f.initializes, f.module.path.suffix != ".py"))


def find_groups(project: Project) -> list[Group]:
    """The groups that have a file among the project's targets."""
    files = _Files(project)
    wanted = [file for path in sorted(project.targets) if (file := files.get(path))]
    if not wanted:
        return []
    everything = [file for path in project.paths if (file := files.get(path))]
    groups: list[Group] = []
    for file in everything:
        if file.initializes:
            _join(groups, files.around(file))
    for file in everything:
        if not any(file in group.files for group in groups):
            _adopt(groups, file, files.around(file))
    for group in groups:
        group.files.sort(key=lambda file: file.module.path)
    return [group for group in groups if any(file in wanted for file in group.files)]


class _Files:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.known: dict[Path, AmpFile | None] = {}

    def get(self, path: Path) -> AmpFile | None:
        if path not in self.known:
            try:
                text = self.project.source(path).text
                is_candidate = any(word in text for word in TRIGGERS)
                module = self.project.module(path) if is_candidate else None
                self.known[path] = scan(self.project, module) if module else None
            except FileError:
                self.known[path] = None
        return self.known[path]

    def around(self, file: AmpFile) -> Group:
        """The files that can run in one process with it, also those that git ignores."""
        paths = Program(self.project, [file.module.path]).paths
        return Group(list(filter(None, map(self.get, paths))), set(paths))


def _join(groups: list[Group], new: Group) -> None:
    """Groups that share a file become one, unless that file works with either form."""
    ties = [file for file in new.files if not file.is_neutral]
    for old in [group for group in groups if any(file in group.files for file in ties)]:
        groups.remove(old)
        new.files += [file for file in old.files if file not in new.files]
        new.paths |= old.paths
    groups.append(new)


def _adopt(groups: list[Group], file: AmpFile, new: Group) -> None:
    """No import leads to this file, yet a registry may load it. It joins its neighbours."""
    home = _package(file.module.path)
    if any(use.member for use in file.uses):
        for group in groups:
            if any(_package(path) == home for path in group.paths):
                new.files += [f for f in group.files if f not in new.files]
    _join(groups, new)


def _package(path: Path) -> Path:
    """The top-level package of a file, or its folder."""
    folder = path.parent
    while (folder / "__init__.py").is_file() and (folder.parent / "__init__.py").is_file():
        folder = folder.parent
    return folder
