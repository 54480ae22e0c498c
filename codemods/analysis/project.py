"""The files that can see each other, read and parsed only when something asks for them."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path

from codemods.analysis.module import Module
from codemods.model import FileError
from codemods.source import Source

# A file of one of these names, deep in a project, is not what `import torch` means.
_LIBRARIES = sys.stdlib_module_names | {"amp_shim", "apex", "numpy", "torch"}


class Project:
    """``targets`` are the files to report on and change. The rest of ``root`` is only read."""

    def __init__(
        self, root: Path, targets: Iterable[Path], walk: Callable[[Path], Iterable[Path]]
    ) -> None:
        self.root = root
        self.targets = frozenset(targets)
        self._walk = walk
        self._sources: dict[Path, Source] = {}
        self._modules: dict[Path, Module] = {}
        self._imports: dict[tuple[Path, str], Path | None] = {}

    @cached_property
    def paths(self) -> list[Path]:
        """Every file of the project. This walks the whole tree."""
        return sorted({*self._walk(self.root), *self.targets})

    def source(self, path: Path) -> Source:
        if path not in self._sources:
            self._sources[path] = Source.read(path)
        return self._sources[path]

    def module(self, path: Path) -> Module:
        """The parsed file. Raises FileError."""
        if path not in self._modules:
            self._modules[path] = Module(self.source(path), self)
        return self._modules[path]

    def try_module(self, path: Path) -> Module | None:
        try:
            return self.module(path)
        except FileError:
            return None

    def update(self, source: Source) -> None:
        """Let later analysis see new text, which is not on disk yet."""
        self._sources[source.path] = source
        self._modules.pop(source.path, None)

    def search(self, pattern: str, under: Path | None = None) -> Iterator[Path]:
        """The readable files whose text matches a regular expression."""
        regex = re.compile(pattern)
        prefix = (under or self.root).parts
        for path in self.paths:
            try:
                if path.parts[: len(prefix)] == prefix and regex.search(self.source(path).text):
                    yield path
            except FileError:
                continue

    def locate(self, importer: Path, dotted: str, level: int = 0) -> Path | None:
        """The file or folder that an import means, or None if it is not the project's."""
        parts = dotted.split(".") if dotted else []
        if level:
            folders = importer.parents
            return module_at(folders[level - 1], parts) if level <= len(folders) else None
        key = importer, dotted
        if key not in self._imports:
            self._imports[key] = self._locate_absolute(importer, parts)
        return self._imports[key]

    def _locate_absolute(self, importer: Path, parts: list[str]) -> Path | None:
        # Scripts run from many folders, so any folder above the importer may be on sys.path.
        folders = [f for f in importer.parents if f.is_relative_to(self.root)]
        for folder in [*folders, *(f / name for f in folders for name in ("src", "lib"))]:
            found = module_at(folder, parts)
            if found is None or found == importer:
                continue
            if parts[0] in _LIBRARIES and (
                found.is_dir()
                or (folder / "__init__.py").is_file()
                or is_apex_package(folder / parts[0])
            ):
                continue
            return found
        return None


def module_at(folder: Path, parts: list[str]) -> Path | None:
    """A package's ``__init__.py``, a module's file, or a folder with no ``__init__.py``."""
    path = folder.joinpath(*parts)
    for candidate in (path / "__init__.py", *([path.with_name(f"{path.name}.py")] * bool(parts))):
        if candidate.is_file():
            return candidate
    return path if path.is_dir() else None


def is_apex_package(folder: Path) -> bool:
    """Whether a folder is a copy of NVIDIA's apex, which is a library even inside a project."""
    parts = ("amp", "multi_tensor_apply", "fp16_utils", "normalization")
    return folder.name == "apex" and any((folder / part).is_dir() for part in parts)
