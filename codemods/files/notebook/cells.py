"""Join a notebook's cells into one text for the rules, and part them again.

A script that ``%%writefile`` cells hold is a text of its own. Its path treats the notebook as a
folder, as in ``run.ipynb/train.py``.
"""

from __future__ import annotations

import codecs
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from codemods.files.notebook import layout
from codemods.files.notebook.layout import CodeCell
from codemods.files.notebook.magics import (
    MARK,
    Magics,
    is_foreign,
    unknown_cell_magic,
    written_script,
)
from codemods.files.source import Cell, Source
from codemods.findings import FileError

# A statement, since comments travel with the code below them. An edit that spans two cells
# indents it, which is how such an edit is noticed.
_DIVIDER = f"pass  # {MARK}cell__"
_BETWEEN_CELLS = re.compile(rf"^{_DIVIDER}\r?\n", re.MULTILINE)
_CELL_MAGIC = re.compile(r"\s*(%%.*\n)")


def is_notebook(path: Path) -> bool:
    return path.suffix.lower() == ".ipynb"


def file_of(path: Path) -> Path:
    """The notebook, for the path of a script in it. Any other path is a file already."""
    if ".ipynb" not in str(path).lower():
        return path
    return next((p for p in path.parents if is_notebook(p) and not p.is_dir()), path)


@dataclass(frozen=True)
class _Joined(Source):
    cells: Sequence[CodeCell] = field(default=(), repr=False)

    def cell(self, line: int) -> Cell | None:
        if not self.cells:
            return None
        index = bisect_right(self._first_lines, line) - 1
        cell = self.cells[index]
        line_in_cell = line - self._first_lines[index] + 1 + self._lines_above(cell)
        return Cell(cell.number, line_in_cell, cell.execution_count)

    def _lines_above(self, cell: CodeCell) -> int:
        return 0

    @cached_property
    def _first_lines(self) -> list[int]:
        return [1, *(n + 1 for n, text in enumerate(self.lines, 1) if text.rstrip() == _DIVIDER)]

    def _parted(self) -> list[str]:
        texts = _BETWEEN_CELLS.split(self.text)
        if len(texts) != len(self.cells):
            raise FileError(self.path, "it would span several cells; merge them and run again")
        return texts


def _join(texts: Iterable[str]) -> str:
    return f"{_DIVIDER}\n".join(f"{text}\n" for text in texts)


@dataclass(frozen=True)
class Script(_Joined):
    """What a ``%%writefile`` cell, and those that append to it, write to a Python file."""

    def encode(self) -> bytes:
        self.code_of_cells()
        return super().encode()

    def code_of_cells(self) -> dict[int, str]:
        codes = {}
        for cell, text in zip(self.cells, self._parted(), strict=True):
            start = _body_start(cell)
            body = _not_empty(text) if cell.code[start:].strip() else text
            codes[cell.number] = cell.code[:start] + _like(cell.code[start:], body)
        return codes

    def _lines_above(self, cell: CodeCell) -> int:
        return cell.code.count("\n", 0, _body_start(cell))


def _body_start(cell: CodeCell) -> int:
    written = written_script(cell.code)
    return written.start if written else 0


def _scripts(notebook: Path, cells: Sequence[CodeCell]) -> dict[Path, Script]:
    parts: dict[Path, list[CodeCell]] = {}
    latest: dict[Path, Path] = {}
    for cell in cells:
        if written := written_script(cell.code):
            if not (written.appends and written.name in latest):
                folder = notebook / f"cell {cell.number}" if written.name in latest else notebook
                latest[written.name] = folder / written.name
            parts.setdefault(latest[written.name], []).append(cell)
    return {
        path: Script(path, _join(cell.code[_body_start(cell) :] for cell in own), cells=own)
        for path, own in parts.items()
    }


@dataclass(frozen=True)
class Notebook(_Joined):
    raw: str = field(default="", repr=False)
    magics: Magics = field(default_factory=Magics, repr=False, compare=False)
    scripts: Mapping[Path, Script] = field(default_factory=dict, repr=False, compare=False)
    #: The text of each cell before any edit.
    _texts: Sequence[str] = field(default=(), repr=False)

    @classmethod
    def decode(cls, path: Path, data: bytes) -> Source:
        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        try:
            raw = data.decode(encoding)
            cells = layout.code_cells(raw)
        except (ValueError, RecursionError) as error:
            line = error.lineno if isinstance(error, json.JSONDecodeError) else None
            return Source.undecodable(
                data, FileError(path, f"is not a valid notebook: {error}", line)
            )
        magics = Magics()
        texts = [magics.hide(cell.code) for cell in cells]
        scripts = _scripts(path, cells)
        return cls(
            path,
            _join(texts),
            encoding,
            cells=cells,
            raw=raw,
            magics=magics,
            scripts=scripts,
            _texts=texts,
        )

    def with_script(self, script: Script) -> Notebook:
        return replace(self, scripts={**self.scripts, script.path: script})

    def encode(self) -> bytes:
        return self._json.encode(self.encoding, "backslashreplace")

    def command(self, line: int) -> str | None:
        return self.magics.command(self.lines[line - 1])

    def installs_apex(self, line: int) -> bool:
        commands = self.magics.commands.items()
        return any(c.installs_apex for name, c in commands if name in self.lines[line - 1])

    def unknown_magic(self, line: int) -> str | None:
        """The cell magic above a line, if we cannot tell how it runs its cell."""
        return unknown_cell_magic(self.cells[bisect_right(self._first_lines, line) - 1].code)

    def line_in_json(self, number: int) -> int:
        """Where the code of a cell begins in the file."""
        return self._json.count("\n", 0, self._places[number].start) + 1

    @cached_property
    def _places(self) -> dict[int, slice]:
        numbers = (cell.number for cell in self.cells)
        return dict(zip(numbers, layout.places(self._json, self.cells), strict=True))

    @cached_property
    def _json(self) -> str:
        codes = self._code_of_cells() if self.cells else {}
        for script in self.scripts.values():
            codes |= script.code_of_cells()
        changed = [cell for cell in self.cells if codes[cell.number] != cell.code]
        pieces, end = [], 0
        for cell, place in zip(changed, layout.places(self.raw, changed), strict=True):
            source = layout.source_value(self.raw, place, codes[cell.number])
            pieces += [self.raw[end : place.start], source]
            end = place.stop
        return "".join([*pieces, self.raw[end:]])

    def _code_of_cells(self) -> dict[int, str]:
        if self.text == _join(self._texts):
            return {cell.number: cell.code for cell in self.cells}
        texts = self._parted()
        try:
            codes = self.magics.restore(texts)
        except ValueError as error:
            raise FileError(self.path, str(error)) from error
        for cell, code in zip(self.cells, codes, strict=True):
            if is_foreign(cell.code) and code.strip() != cell.code.strip():
                raise FileError(self.path, f"it would put Python into cell {cell.number}")
        return {
            cell.number: cell.code if new == f"{old}\n" else _like(cell.code, code)
            for cell, old, new, code in zip(self.cells, self._texts, texts, codes, strict=True)
        }


def _not_empty(body: str) -> str:
    """IPython refuses a cell magic that has nothing below it."""
    return body if body.strip() else "pass"


def _like(old: str, new: str) -> str:
    """Give new code the edges of the old, whatever joining and editing have left there."""
    if new == f"{old}\n":
        return old
    if opening := _CELL_MAGIC.match(old):  # It only works at the top, above any new code.
        magic = re.escape(opening[1].rstrip())
        new = opening[1] + _not_empty(re.sub(rf"(?m)^[ \t]*{magic}\s*?\n", "", new, count=1))
    core = old.strip("\r\n")
    head, tail = old.partition(core)[::2] if core else ("", "")
    return head + new.strip("\r\n") + tail
