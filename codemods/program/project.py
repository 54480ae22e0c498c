"""The files that can see each other, read and parsed only when something asks for them."""

from __future__ import annotations

import ast
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from codemods.files import storage
from codemods.files.notebook import Notebook, file_of, is_notebook
from codemods.files.source import Source
from codemods.files.walk import is_apex_package
from codemods.findings import FileError
from codemods.program.module import Module
from codemods.program.syntax import statements_under

# A file of one of these names, deep in a project, is not what `import torch` means.
_LIBRARIES = sys.stdlib_module_names | {"amp_shim", "apex", "numpy", "torch"}
_SOURCE_FOLDERS = ("src", "lib")


class Project:
    """``targets`` are the files to report on and change. The rest of ``root`` is only read."""

    # A parsed file takes about a hundred times the memory of its text.
    _RECENT_MODULES = 40

    def __init__(
        self, root: Path, targets: Iterable[Path], walk: Callable[[Path], Iterable[Path]]
    ) -> None:
        self.root = root
        self._named = frozenset(targets)
        self._walk = walk
        self._sources: dict[Path, Source] = {}
        #: The sources that differ from the disk.
        self._updates: dict[Path, Source] = {}
        self._originals: dict[Path, Source] = {}
        self._failures: dict[Path, FileError] = {}
        self._imports: dict[tuple[Path, str], Path | None] = {}
        self._imported: dict[Path, frozenset[Path]] = {}
        self._importers: dict[Path, frozenset[Path]] = {}
        self._candidates: dict[Path, list[Source]] = {}
        self._import_paths: dict[Path, list[Path]] = {}
        # While anything holds a module it is the only one for its file, so its nodes stay valid.
        self._modules: WeakValueDictionary[Path, Module] = WeakValueDictionary()
        self._recent: dict[Path, Module] = {}
        self._kept: dict[Path, Module] = {}

    def __getstate__(self) -> dict[str, Any]:
        """A worker process gets the edits so far, and reads and parses for itself."""
        return vars(self.narrowed(self._named)) | {"_modules": None, "_sources": self._updates}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _modules=WeakValueDictionary())

    def narrowed(self, targets: Iterable[Path]) -> Project:
        """The same text with other targets."""
        project = Project(self.root, targets, self._walk)
        project._sources, project._updates = dict(self._sources), dict(self._updates)
        project._imported, project._originals = dict(self._imported), dict(self._originals)
        return project

    @cached_property
    def targets(self) -> frozenset[Path]:
        return self._with_scripts(self._named)

    def _with_scripts(self, paths: Collection[Path]) -> frozenset[Path]:
        return frozenset(paths).union(*(self._scripts(p) for p in paths if is_notebook(p)))

    def _scripts(self, notebook: Path) -> Mapping[Path, Source]:
        """The scripts that a notebook writes, which count as files inside it."""
        source = next(self.readable([notebook]), None)
        return source.scripts if isinstance(source, Notebook) else {}

    @cached_property
    def paths(self) -> list[Path]:
        """Every file of the project, once. This walks the whole tree."""
        others = {self._canonical(p) for p in self._walk(self.root) if p not in self.targets}
        return sorted(self._with_scripts(others) | self.targets, key=lambda path: path.parts)

    def source(self, path: Path) -> Source:
        """Raises FileError."""
        if path not in self._sources:
            script = self._scripts(file).get(path) if (file := file_of(path)) != path else None
            self._sources[path] = script or storage.read(path)
        return self._sources[path]

    def readable(self, paths: Iterable[Path]) -> Iterator[Source]:
        for path in paths:
            with suppress(FileError):
                yield self.source(path)

    def module(self, path: Path) -> Module:
        """The parsed file. Raises FileError."""
        module = self._recent.pop(path, None) or self._modules.get(path) or self._parse(path)
        self._recent[path] = module
        return module

    def _parse(self, path: Path) -> Module:
        if path in self._failures:
            raise self._failures[path].with_traceback(None)
        try:
            module = self._modules[path] = Module(self.source(path))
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
        self._originals.setdefault(source.path, self._sources.get(source.path, source))
        self._sources[source.path] = self._updates[source.path] = source
        self._failures.pop(source.path, None)
        self._imported.pop(source.path, None)
        self._importers.clear()
        self._candidates.clear()
        vars(self).pop("_all_sources", None)
        # What is known about any module may rest on the old text of this one.
        self.forget_modules()

    def original(self, path: Path) -> Source | None:
        """What a file was before its first update, if it differs now."""
        first = self._originals.get(path)
        return first if first and first.text != self.source(path).text else None

    def forget_modules(self) -> None:
        for modules in (self._modules, self._recent, self._kept):
            modules.clear()

    def release(self, keep: Iterable[Path]) -> None:
        """Free all but the latest modules. Those in ``keep`` stay until the next update."""
        self._kept.update({path: self._modules[path] for path in keep if path in self._modules})
        for path in list(self._recent)[: -self._RECENT_MODULES]:
            del self._recent[path]

    def containing(self, word: str) -> Iterator[Path]:
        """The readable files whose text holds ``word``. This only picks the files to parse."""
        return (source.path for source in self._all_sources if word in source.text)

    @cached_property
    def _all_sources(self) -> list[Source]:
        return list(self.readable(self.paths))

    def imported_by(self, path: Path) -> frozenset[Path]:
        """The files that the import statements of one file run, be they ignored or not."""
        if path not in self._imported:
            module = self.try_module(path)
            located = (
                self.locate(path, dotted, level)
                for level, dotted in (set(_imported_modules(module.tree)) if module else ())
            )
            self._imported[path] = frozenset(p for p in located if p and p.suffix == ".py")
        return self._imported[path]

    def importers_of(self, path: Path) -> frozenset[Path]:
        if path not in self._importers:
            self._importers[path] = frozenset(
                other for other in self.possible_importers(path) if path in self.imported_by(other)
            )
        return self._importers[path]

    def possible_importers(self, path: Path) -> list[Path]:
        """As far as their text tells, with no file parsed."""
        module = path.parent if path.stem == "__init__" else path.with_suffix("")
        return [source.path for source in self._able_to_import(module)]

    def _able_to_import(self, module: Path) -> list[Source]:
        """An import spells each name on the way from the importer's own folders to the module."""
        if module == self.root or not module.is_relative_to(self.root):
            return self._all_sources
        if module not in self._candidates:
            name, inside = module.name, module.parts
            self._candidates[module] = [
                source
                for source in self._able_to_import(module.parent)
                if name in _SOURCE_FOLDERS
                or source.path.parts[: len(inside)] == inside
                or name in source.text
            ]
        return self._candidates[module]

    def locate(self, importer: Path, dotted: str, level: int = 0) -> Path | None:
        """The file or folder that an import means, or None if it is not the project's."""
        if ".apex.apex." in f".{dotted}.":  # A clone of apex is still the library.
            return None
        parts = dotted.split(".") if dotted else []
        if level:
            folders = importer.parents
            found = self._module_at(folders[level - 1], parts) if level <= len(folders) else None
            return found and self._canonical(found)
        key = importer, dotted
        if key not in self._imports:
            self._imports[key] = self._locate_absolute(importer, parts)
        return self._imports[key]

    def _locate_absolute(self, importer: Path, parts: list[str]) -> Path | None:
        for folder in self._import_path(importer if is_notebook(importer) else importer.parent):
            found = self._module_at(folder, parts)
            if found is None or found == importer:
                continue
            if parts[0] in _LIBRARIES and (
                found.is_dir()
                or (folder / "__init__.py").is_file()
                or is_apex_package(folder / parts[0])
                or (folder / parts[0] / "autograd").is_dir()  # A copy of torch is still torch.
            ):
                continue
            return self._canonical(found)
        return None

    def _module_at(self, folder: Path, parts: list[str]) -> Path | None:
        if not is_notebook(notebook := file_of(folder / "__init__.py")):
            return module_at(folder, parts)
        path = folder.joinpath(*parts)
        candidates = path / "__init__.py", path.parent / f"{path.name}.py"
        return next((found for found in candidates if found in self._scripts(notebook)), None)

    def folders_from(self, folder: Path) -> list[Path]:
        """A folder and those above it, as far as they are the project's."""
        if not folder.is_relative_to(self.root):
            return []
        return [folder, *folder.parents[: len(folder.parts) - len(self.root.parts)]]

    def _import_path(self, home: Path) -> list[Path]:
        """Scripts run from many folders, so any folder above a file may be on ``sys.path``."""
        if home not in self._import_paths:
            above = self.folders_from(home)
            beside = (folder / name for folder in above for name in _SOURCE_FOLDERS)
            self._import_paths[home] = [*above, *filter(os.path.isdir, beside)]
        return self._import_paths[home]

    def _canonical(self, path: Path) -> Path:
        """A link to another file of the project is that file, and not a second copy of it."""
        if path in self.targets or not os.path.islink(path):
            return path
        real, root = Path(os.path.realpath(path)), os.path.realpath(self.root)
        return self.root / real.relative_to(root) if real.is_relative_to(root) else path


def _imported_modules(node: ast.AST) -> Iterator[tuple[int, str]]:
    """Each module that may be imported, with its relative level and the packages above it."""
    for statement in statements_under(node):
        if isinstance(statement, ast.Import):
            level, names = 0, [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom):
            level, base = statement.level, statement.module or ""
            names = [f"{base}.{alias.name}".strip(".*") for alias in statement.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            for end in range(not level, len(parts) + 1):
                yield level, ".".join(parts[:end])


def module_at(folder: Path, parts: list[str]) -> Path | None:
    """A package's ``__init__.py``, a module's file, or a folder with no ``__init__.py``."""
    path = os.path.join(folder, *parts)
    for candidate in (os.path.join(path, "__init__.py"), *([f"{path}.py"] * bool(parts))):
        if os.path.isfile(candidate):
            return Path(candidate)
    return Path(path) if os.path.isdir(path) else None
