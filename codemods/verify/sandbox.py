"""Shows a command the project with some files replaced, and throws away what it writes there.

Where the system allows it, an overlay mount covers the project at its own path. Elsewhere the
command runs in a tree of links to the project's files, and the project itself is read-only.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from codemods.verify import supervisor

#: New contents, by path from the top of the project.
Changes = Mapping[str, bytes]

# A folder with this many entries and no Python is a data set, and is not looked into.
_CROWDED = 1000
# Scripts find their neighbours from their real path, and shells append to logs.
_COPIED = (".py", ".sh", ".bash", ".log", ".out", ".err")
_LARGEST_COPY = 16 * 2**20


@dataclass(frozen=True)
class View:
    """One use of a sandbox. ``root`` is where the command finds the project."""

    project: Path
    root: Path
    scratch: Path
    overlays: dict[str, str]
    read_only: list[str]

    @property
    def private(self) -> list[str]:
        """The folders in which writing is harmless."""
        return list(self.overlays) or [str(self.root)]

    def translate(self, text: str) -> str:
        """Point the project's absolute path, in an argument or a variable, at this view."""
        path = rf"(?<![^\s=:'\"]){re.escape(str(self.project))}(?![^\s/:'\"])"
        return re.sub(path, lambda _: str(self.root), text)

    @contextlib.contextmanager
    def start(
        self,
        command: Sequence[str],
        cwd: Path,
        environment: Mapping[str, str],
        stdout: IO[bytes],
        stderr: IO[bytes],
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Run the command. When the block ends, so has every process that it started."""
        folder = str(self.root / cwd.relative_to(self.project))
        spec = {
            "command": list(map(self.translate, command)),
            "cwd": folder,
            "overlays": self.overlays,
            "read_only": self.read_only,
        }
        temporary = self.scratch / "tmp"
        temporary.mkdir()
        process = subprocess.Popen(
            [sys.executable, "-I", supervisor.__file__, json.dumps(spec)],
            env={**environment, "PWD": folder, "TMPDIR": str(temporary)},
            stdin=subprocess.PIPE,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,  # Ctrl-C must not reach a script that saves on Ctrl-C.
        )
        try:
            yield process
        finally:
            process.communicate()


class Sandbox:
    def __init__(self, project: Path) -> None:
        self.project = project
        self._linked = _linked_from(project)
        self.uses_overlay = True
        self.uses_overlay = not self._covers_a_mount() and self._can_write()

    @property
    def is_enforced(self) -> bool:
        """Whether the kernel protects the project. If not, only Python's writes are held back."""
        return self.uses_overlay or supervisor.has_landlock()

    @contextlib.contextmanager
    def view(self, changes: Changes) -> Iterator[View]:
        with tempfile.TemporaryDirectory(prefix="amp-verify-") as name:
            scratch = Path(name).resolve()
            layer = scratch / "files" / self.project.name
            layer.mkdir(parents=True)
            for path, content in changes.items():
                (layer / path).parent.mkdir(parents=True, exist_ok=True)
                (layer / path).write_bytes(content)
                if (self.project / path).exists():
                    shutil.copymode(self.project / path, layer / path)
            overlays = {}
            if self.uses_overlay:
                overlays = {self.project: layer}
                overlays |= {f: Path(tempfile.mkdtemp(dir=scratch)) for f in self._folders()[1:]}
            else:
                _link_tree(self.project, layer, {self.project: layer})
            exposed = [path for path in (self.project, *self._linked) if path not in overlays]
            yield View(
                self.project,
                self.project if overlays else layer,
                scratch,
                {str(folder): str(each) for folder, each in overlays.items()},
                list(map(str, exposed)) if supervisor.has_landlock() else [],
            )

    def _folders(self) -> list[Path]:
        return [self.project, *(path for path in self._linked if path.is_dir())]

    def _covers_a_mount(self) -> bool:
        """An overlay would hide a volume that is mounted inside the project."""
        lines = Path("/proc/self/mounts").read_bytes().splitlines()
        mounts = [Path(os.fsdecode(line.split()[1].replace(rb"\040", b" "))) for line in lines]
        return any(folder in mount.parents for folder in self._folders() for mount in mounts)

    def _can_write(self) -> bool:
        probe = [sys.executable, "-Ic", "import tempfile; tempfile.mkdtemp(dir='.')"]
        with (
            self.view({}) as view,
            open(os.devnull, "wb") as nowhere,
            view.start(probe, self.project, os.environ, nowhere, nowhere) as process,
        ):
            return process.wait() == 0


def _linked_from(project: Path) -> list[Path]:
    """The files and folders elsewhere that the project links to, such as ``runs -> /scratch``."""
    found: set[Path] = set()
    folders = [project]
    while folders:
        for entry in _entries(folders.pop()) or []:
            if entry.is_symlink():
                found.add(Path(os.path.realpath(entry)))
            elif entry.is_dir():
                folders.append(entry)
    temporary = Path(tempfile.gettempdir()).resolve()
    off_limits = {*project.parents, temporary, *temporary.parents}
    # An overlay covers only folders, so a file stands for its folder where it can.
    found = {
        path.parent if path.is_file() and path.parent not in off_limits else path
        for path in found
        if path.is_dir() or path.is_file()
    }
    found = (found - off_limits) | {project}
    return sorted(path for path in found - {project} if found.isdisjoint(path.parents))


def _link_tree(source: Path, copy: Path, copies: dict[Path, Path]) -> None:
    """Fill ``copy`` with links to the files of ``source``. ``copies`` holds the folders made."""
    for entry in sorted(source.iterdir(), key=Path.is_symlink):
        mine, real = copy / entry.name, Path(os.path.realpath(entry))
        if mine.is_file():
            continue
        twin = next((folder for folder in (real, *real.parents) if folder in copies), None)
        if twin and entry.is_symlink():
            if not mine.exists():
                mine.symlink_to(copies[twin] / real.relative_to(twin))
        elif mine.is_dir() or (real.is_dir() and _is_worth_a_tree(real, copy)):
            mine.mkdir(exist_ok=True)
            _link_tree(real, mine, {**copies, real: mine})
        elif entry.suffix in _COPIED and real.is_file() and real.stat().st_size <= _LARGEST_COPY:
            shutil.copy2(real, mine)
        else:
            mine.symlink_to(real)


def _is_worth_a_tree(folder: Path, copy: Path) -> bool:
    return not copy.is_relative_to(folder) and _entries(folder) is not None


def _entries(folder: Path) -> list[Path] | None:
    """None for a folder that is taken as a whole: data, an environment or git's own."""
    try:
        names = os.listdir(folder)
    except OSError:
        return None
    is_data = len(names) >= _CROWDED and not any(name.endswith(".py") for name in names)
    if is_data or folder.name == ".git" or {"pyvenv.cfg", "conda-meta"}.intersection(names):
        return None
    return [folder / name for name in names]
