"""Which files import which, read from their text so that no file has to be parsed for it.

A pattern also matches inside strings. That can only add an edge, which makes callers more careful.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from codemods.analysis.project import Project
from codemods.model import FileError

_IMPORT = re.compile(r"import[ \t]+(\([^)]*\)|(?:[^\n#;\\]|\\\r?\n)+)")
_FROM = re.compile(r"from[ \t]+(\.*)[ \t]*([\w.]*)[ \t]*$")
_NAME = re.compile(r"([\w.]+)(?:\s+as\s+\w+)?")


class ImportGraph:
    def __init__(self, project: Project) -> None:
        self.project = project
        self._spelled: dict[Path, list[tuple[int, str]]] = {}
        self._imports: dict[Path, set[Path]] = {}

    def program(self, path: Path) -> frozenset[Path]:
        """Every file that can be in one process with ``path``."""
        return frozenset(_closure(_closure([path], self.importers), self.imports))

    def imports(self, path: Path) -> set[Path]:
        if path not in self._imports:
            found = set()
            for level, dotted in self._spellings(path):
                target = self.project.locate(path, dotted, level)
                if target is not None:
                    # Importing a module runs the `__init__.py` of each package on the way.
                    packages = list(target.parents)[: dotted.count(".")]
                    found |= {target, *(folder / "__init__.py" for folder in packages)}
            self._imports[path] = found & self._files
        return self._imports[path]

    def importers(self, path: Path) -> set[Path]:
        name = path.parent.name if path.stem == "__init__" else path.stem
        return {other for other in self._by_word.get(name, ()) if self._names(other, path, name)}

    def _names(self, importer: Path, path: Path, word: str) -> bool:
        for level, dotted in self._spellings(importer):
            parts = dotted.split(".")
            if word in parts:
                prefix = ".".join(parts[: len(parts) - parts[::-1].index(word)])
                if self.project.locate(importer, prefix, level) == path:
                    return True
        return False

    @cached_property
    def _files(self) -> set[Path]:
        return set(self.project.paths)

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
