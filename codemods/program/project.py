"""The files that can see each other, read and parsed only when something asks for them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import tee
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from codemods.files import storage
from codemods.files.source import Source
from codemods.files.walk import is_apex_package
from codemods.findings import FileError
from codemods.program.module import Module
from codemods.program.search import as_test

# A file of one of these names, deep in a project, is not what `import torch` means.
_LIBRARIES = sys.stdlib_module_names | {"amp_shim", "apex", "numpy", "torch"}


class Project:
    """``targets`` are the files to report on and change. The rest of ``root`` is only read."""

    # A parsed file takes about a hundred times the memory of its text.
    _RECENT_MODULES = 40

    def __init__(
        self, root: Path, targets: Iterable[Path], walk: Callable[[Path], Iterable[Path]]
    ) -> None:
        self.root = root
        self.targets = frozenset(targets)
        self._walk = walk
        #: Since this was last cleared, each file whose module was asked for, and each folder from
        #: which an import was looked up.
        self.reads: set[Path] = set()
        self._sources: dict[Path, Source] = {}
        #: The sources that differ from the disk.
        self._updates: dict[Path, Source] = {}
        self._searches: dict[str, Iterator[Path]] = {}
        self._failures: dict[Path, FileError] = {}
        self._imports: dict[tuple[Path, str], Path | None] = {}
        self._import_paths: dict[Path, list[Path]] = {}
        # While anything holds a module it is the only one for its file, so its nodes stay valid.
        self._modules: WeakValueDictionary[Path, Module] = WeakValueDictionary()
        self._recent: dict[Path, Module] = {}
        self._kept: dict[Path, Module] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker process gets the edits so far, and reads and parses for itself."""
        return vars(self.narrowed(self.targets)) | {"_modules": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _modules=WeakValueDictionary())

    def narrowed(self, targets: Iterable[Path]) -> Project:
        """The same text with other targets."""
        project = Project(self.root, targets, self._walk)
        for source in self._updates.values():
            project.update(source)
        return project

    @cached_property
    def paths(self) -> list[Path]:
        """Every file of the project, once. This walks the whole tree."""
        others = {self._canonical(p) for p in self._walk(self.root) if p not in self.targets}
        return sorted(others | self.targets, key=lambda path: path.parts)

    def source(self, path: Path) -> Source:
        """Raises FileError."""
        if path not in self._sources:
            self._sources[path] = storage.read(path)
        return self._sources[path]

    def module(self, path: Path) -> Module:
        """The parsed file. Raises FileError."""
        self.reads.add(path)
        module = self._recent.pop(path, None) or self._modules.get(path) or self._parse(path)
        self._recent[path] = module
        return module

    def _parse(self, path: Path) -> Module:
        if path in self._failures:
            raise self._failures[path].with_traceback(None)
        try:
            module = self._modules[path] = Module(self.source(path), self)
        except FileError as error:
            self._failures[path] = error
            raise
        return module

    def try_module(self, path: Path) -> Module | None:
        try:
            return self.module(path)
        except FileError:
            return None

    def update(self, source: Source) -> None:
        """Let later analysis see new text, which is not on disk yet."""
        self._sources[source.path] = self._updates[source.path] = source
        self._failures.pop(source.path, None)
        self._searches.clear()
        vars(self).pop("_all_sources", None)
        # What is known about any module may rest on the old text of this one.
        self.forget_modules()

    def forget_modules(self) -> None:
        for modules in (self._modules, self._recent, self._kept):
            modules.clear()

    def release(self, keep: Iterable[Path]) -> None:
        """Free all but the latest modules. Those in ``keep`` stay until the next update."""
        self._kept.update({path: self._modules[path] for path in keep if path in self._modules})
        for path in list(self._recent)[: -self._RECENT_MODULES]:
            del self._recent[path]

    def search(self, pattern: str) -> Iterator[Path]:
        """The readable files whose text matches a regular expression."""
        if pattern not in self._searches:
            holds = cache(as_test(pattern))  # Many files are copies of another.
            self._searches[pattern] = (s.path for s in self._all_sources if holds(s.text))
        # Most callers stop at the first match. The next goes on from there.
        self._searches[pattern], found = tee(self._searches[pattern])
        return found

    @cached_property
    def _all_sources(self) -> list[Source]:
        sources = []
        for path in self.paths:
            with suppress(FileError):
                sources.append(self.source(path))
        return sources

    def locate(self, importer: Path, dotted: str, level: int = 0) -> Path | None:
        """The file or folder that an import means, or None if it is not the project's."""
        self.reads.add(importer.parent)
        parts = dotted.split(".") if dotted else []
        if level:
            folders = importer.parents
            found = module_at(folders[level - 1], parts) if level <= len(folders) else None
            return found and self._canonical(found)
        key = importer, dotted
        if key not in self._imports:
            self._imports[key] = self._locate_absolute(importer, parts)
        return self._imports[key]

    def _locate_absolute(self, importer: Path, parts: list[str]) -> Path | None:
        for folder in self._import_path(importer.parent):
            found = module_at(folder, parts)
            if found is None or found == importer:
                continue
            if parts[0] in _LIBRARIES and (
                found.is_dir()
                or (folder / "__init__.py").is_file()
                or is_apex_package(folder / parts[0])
            ):
                continue
            return self._canonical(found)
        return None

    def folders_from(self, folder: Path) -> list[Path]:
        """A folder and those above it, as far as they are the project's."""
        if not folder.is_relative_to(self.root):
            return []
        return [folder, *folder.parents[: len(folder.parts) - len(self.root.parts)]]

    def _import_path(self, home: Path) -> list[Path]:
        """Scripts run from many folders, so any folder above a file may be on ``sys.path``."""
        if home not in self._import_paths:
            above = self.folders_from(home)
            beside = (folder / name for folder in above for name in ("src", "lib"))
            self._import_paths[home] = [*above, *filter(os.path.isdir, beside)]
        return self._import_paths[home]

    def _canonical(self, path: Path) -> Path:
        """A link to another file of the project is that file, and not a second copy of it."""
        if path in self.targets or not os.path.islink(path):
            return path
        real, root = Path(os.path.realpath(path)), os.path.realpath(self.root)
        return self.root / real.relative_to(root) if real.is_relative_to(root) else path


def module_at(folder: Path, parts: list[str]) -> Path | None:
    """A package's ``__init__.py``, a module's file, or a folder with no ``__init__.py``."""
    path = os.path.join(folder, *parts)
    for candidate in (os.path.join(path, "__init__.py"), *([f"{path}.py"] * bool(parts))):
        if os.path.isfile(candidate):
            return Path(candidate)
    return Path(path) if os.path.isdir(path) else None
