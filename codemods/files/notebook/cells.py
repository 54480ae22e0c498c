"""Join a notebook's cells into one text for the rules, and part them again."""

from __future__ import annotations

import codecs
import json
import re
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from codemods.files.notebook import layout
from codemods.files.notebook.magics import MARK, Magics
from codemods.files.source import Cell, Source
from codemods.findings import FileError

# A statement, since comments travel with the code below them. An edit that spans two cells
# indents it, which is how such an edit is noticed.
_DIVIDER = f"pass  # {MARK}cell__"
_BETWEEN_CELLS = re.compile(rf"^{_DIVIDER}\r?\n", re.MULTILINE)
_CELL_MAGIC = re.compile(r"\s*(%%.*\n)")


@dataclass(frozen=True)
class Notebook(Source):
    raw: str = field(default="", repr=False)
    cells: Sequence[layout.CodeCell] = field(default=(), repr=False)
    magics: Magics = field(default_factory=Magics, repr=False, compare=False)

    @classmethod
    def decode(cls, path: Path, data: bytes) -> Source:
        encoding = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "utf-8"
        try:
            raw = data.decode(encoding)
            cells = layout.code_cells(raw)
        except (ValueError, RecursionError) as error:
            line = error.lineno if isinstance(error, json.JSONDecodeError) else None
            defect = FileError(path, f"is not a valid notebook: {error}", line)
            return Source(path, data.decode(json.detect_encoding(data), "replace"), defect=defect)
        magics = Magics()
        text = f"{_DIVIDER}\n".join(f"{magics.hide(cell.code)}\n" for cell in cells)
        return cls(path, text, encoding, raw=raw, cells=cells, magics=magics)

    def encode(self) -> bytes:
        return self._json.encode(self.encoding, "backslashreplace")

    @cached_property
    def _json(self) -> str:
        if not self.cells:
            return self.raw
        pieces, end = [], 0
        places = layout.places(self.raw, self.cells)
        for cell, place, code in zip(self.cells, places, self._code_of_cells(), strict=True):
            if code != cell.code:
                pieces += [self.raw[end : place.start], layout.source_value(self.raw, place, code)]
                end = place.stop
        return "".join([*pieces, self.raw[end:]])

    def _code_of_cells(self) -> list[str]:
        texts = _BETWEEN_CELLS.split(self.text)
        if len(texts) != len(self.cells):
            raise FileError(self.path, "it would span several cells; merge them and run again")
        try:
            codes = self.magics.restore(texts)
        except ValueError as error:
            raise FileError(self.path, str(error)) from error
        return [_like(cell.code, code) for cell, code in zip(self.cells, codes, strict=True)]

    def cell(self, line: int) -> Cell | None:
        if not self.cells:
            return None
        index = bisect_right(self._first_lines, line) - 1
        line_in_cell = line - self._first_lines[index] + 1
        return Cell(self.cells[index].number, line_in_cell, self._file_lines[index])

    def command(self, line: int) -> str | None:
        return self.magics.command(self.lines[line - 1])

    @cached_property
    def _first_lines(self) -> list[int]:
        return [1, *(n + 1 for n, text in enumerate(self.lines, 1) if text.rstrip() == _DIVIDER)]

    @cached_property
    def _file_lines(self) -> list[int]:
        lines, line, position = [], 1, 0
        for place in layout.places(self._json, self.cells):
            line += self._json.count("\n", position, place.start)
            position = place.start
            lines.append(line)
        return lines


def _like(old: str, new: str) -> str:
    """Give new code the edges of the old, whatever joining and editing have left there."""
    if new == f"{old}\n":
        return old
    if opening := _CELL_MAGIC.match(old):  # It only works at the top, above any new code.
        magic = re.escape(opening[1].rstrip())
        new = opening[1] + re.sub(rf"(?m)^[ \t]*{magic}\s*?\n", "", new, count=1)
    core = old.strip("\r\n")
    head, tail = old.partition(core)[::2] if core else ("", "")
    return head + new.strip("\r\n") + tail
