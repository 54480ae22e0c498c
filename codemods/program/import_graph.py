"""Which files import which, read from their text so that no file has to be parsed for it.

A pattern also matches inside strings. That can only add an edge, which makes callers more careful.
"""

from __future__ import annotations

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path

from codemods.findings import FileError
from codemods.program.project import Project

_IMPORT = re.compile(r"import[ \t]+(\([^)]*\)|(?:[^\n#;\\]|\\\r?\n)+)")
_FROM = re.compile(r"from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")
_NAME = re.compile(r"([\w.]+)(?:\s+as\s+\w+)?")


class ImportGraph:
    """Paths are strings inside: a large project has too many imports for pathlib or the disk."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._files = {path.as_posix(): path for path in project.paths}
        self._root = project.root.as_posix()
        self._spelled: dict[Path, list[tuple[int, str]]] = {}
        self.imports = cache(self._imports)
        self.importers = cache(self._importers)

    def program(self, path: Path) -> frozenset[Path]:
        """Every file that can be in one process with ``path``."""
        return frozenset(_closure(_closure([path], self.importers), self.imports))

    def _imports(self, path: Path) -> set[Path]:
        found: set[Path] = set()
        for folder, parts in self._resolved(path):
            # Importing a module runs the `__init__.py` of each package on the way.
            files = (self._file(folder, parts[:end]) for end in range(bool(parts), len(parts) + 1))
            found.update(filter(None, files))
        return found

    def _importers(self, path: Path) -> set[Path]:
        name = path.parent.name if path.stem == "__init__" else path.stem
        return {other for other in self._by_word.get(name, ()) if path in self.imports(other)}

    def _resolved(self, importer: Path) -> Iterator[tuple[str, list[str]]]:
        """Each import of a file of the project, with the folder in which it is found."""
        above = [folder.as_posix() for folder in importer.parents]
        inside = [folder for folder in above if len(folder) >= len(self._root)]
        search_path = [
            *inside,
            *(f"{folder}/{name}" for folder in inside for name in ("src", "lib")),
        ]
        for level, dotted in self._spellings(importer):
            parts = dotted.split(".") if dotted else []
            folders = above[level - 1 : level] if level else search_path
            if level or (parts and parts[0] not in sys.stdlib_module_names):
                hits = (f for f in folders if self._file(f, parts) not in (None, importer))
                yield from ((folder, parts) for folder in islice(hits, 1))

    def _file(self, folder: str, parts: list[str]) -> Path | None:
        stem = "/".join([folder.rstrip("/"), *parts])
        return self._files.get(f"{stem}/__init__.py") or self._files.get(f"{stem}.py")

    @cached_property
    def _by_word(self) -> dict[str, set[Path]]:
        index = defaultdict(set)
        for path in self.project.paths:
            for word in {w for _, dotted in self._spellings(path) for w in dotted.split(".")}:
                index[word].add(path)
        return index

    def _spellings(self, path: Path) -> list[tuple[int, str]]:
        """Each dotted name that the file may import as a module, with its relative level."""
        if path not in self._spelled:
            try:
                text = self.project.source(path).text
            except FileError:
                text = ""
            self._spelled[path] = list(dict.fromkeys(_scan(text)))
        return self._spelled[path]


def _scan(text: str) -> Iterable[tuple[int, str]]:
    for match in _IMPORT.finditer(text):
        names = _NAME.findall(re.sub(r"#.*", "", match[1]))
        origin = _FROM.search(text, text.rfind("\n", 0, match.start()) + 1, match.start())
        if origin is None:
            yield from ((0, name) for name in names if name[0] != ".")
        else:
            level, base = len(origin[1]), origin[2]
            yield level, base
            yield from ((level, f"{base}.{name}".strip(".")) for name in names)


def _closure(start: Iterable[Path], edges: Callable[[Path], set[Path]]) -> set[Path]:
    found, pending = set(start), list(start)
    while pending:
        new = edges(pending.pop()) - found
        found |= new
        pending += new
    return found
