"""A mirror of the file system, made of links, for systems that allow no overlay.

Its folders can be written in and its links replaced. A folder that is not worth the work is one
link, until ``amp_shim.recording.files`` sees Python write below it.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

# A folder with this many entries and no Python is a data set, and is not looked into.
_CROWDED = 1000
# Scripts find their neighbours from their real path, and shells append to logs.
_COPIED = (".py", ".sh", ".bash", ".log", ".out", ".err")
_LARGEST_COPY = 16 * 2**20


def mirror(root: Path, project: Path, places: Iterable[Path]) -> None:
    """Make ``root`` look like ``/``, with real folders down to ``places`` and in the project."""
    for folder in sorted({way for place in places for way in (place, *place.parents)}):
        copy = root / folder.relative_to("/")
        copy.unlink(missing_ok=True)
        copy.mkdir()
        with contextlib.suppress(PermissionError):
            for entry in folder.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    _link(entry, copy / entry.name, root, entry.is_relative_to(project))


def _link(entry: Path, copy: Path, root: Path, is_in_project: bool) -> None:
    if os.path.islink(entry):
        copy.symlink_to(root / Path(os.path.realpath(entry)).relative_to("/"))
    elif is_in_project and entry.suffix in _COPIED and _is_small_file(entry):
        shutil.copy2(entry, copy)
    else:
        copy.symlink_to(entry)


def _is_small_file(path: Path) -> bool:
    return path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= _LARGEST_COPY


def folders_of(project: Path) -> Iterator[Path]:
    """The project's folders and those that it links to, without data, environments and git's."""
    pending = [project]
    while pending:
        folder = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except OSError:
            continue
        names = {entry.name for entry in entries}
        is_data = len(names) >= _CROWDED and not any(name.endswith(".py") for name in names)
        if folder != project and (is_data or names & {"pyvenv.cfg", "conda-meta"}):
            continue
        yield folder
        for entry in entries:
            if entry.is_symlink():
                if os.path.isdir(entry):
                    yield Path(entry).resolve()
            elif entry.is_dir() and entry.name != ".git":
                pending.append(Path(entry))
