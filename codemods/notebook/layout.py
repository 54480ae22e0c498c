"""Find and replace the code in a notebook's JSON, and leave every other character as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from codemods.source import split_lines

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")


class _Value(NamedTuple):
    start: int
    end: int
    value: Any


@dataclass(frozen=True)
class CodeCell:
    #: Counted from 1 over cells of all types, as a reader would count them.
    number: int
    code: str
    #: Where the value of its "source" lies in the JSON.
    start: int
    end: int


def code_cells(raw: str) -> list[CodeCell]:
    """The Python cells. Raises ValueError, with the reason, for what is not a notebook."""
    document = json.loads(raw)
    if not isinstance(document, dict) or not isinstance(document.get("cells"), list):
        raise ValueError("it has no list of cells (only format 4 is read)")
    if not _language(document.get("metadata")).startswith(("python", "ipython")):
        return []
    cells = []
    for number, cell in enumerate(_items(raw, _members(raw, raw.index("{"))["cells"].start), 1):
        if not isinstance(cell.value, dict):
            raise ValueError(f"cell {number} is not an object")
        if cell.value.get("cell_type") == "code" and "source" in cell.value:
            start, end, source = _members(raw, cell.start)["source"]
            lines = source if isinstance(source, list) else [source]
            if not all(isinstance(line, str) for line in lines):
                raise ValueError(f"the source of cell {number} is not text")
            cells.append(CodeCell(number, "".join(lines), start, end))
    return cells


def source_value(raw: str, cell: CodeCell, code: str) -> str:
    """The JSON for new code in a cell, laid out and escaped like the old."""
    old = raw[cell.start : cell.end]
    if code == cell.code:
        return old
    if old.startswith('"'):
        return json.dumps(code, ensure_ascii=old.isascii())
    items = list(_items(old, 0))
    if not items or not code:
        return json.dumps(split_lines(code))
    opening, closing = old[: items[0].start], old[items[-1].end :]
    if len(items) > 1:
        separator = old[items[0].end : items[1].start]
    else:  # On one line, a comma is followed by what follows the colon.
        separator = "," + (opening[1:] or raw[cell.start - 1].strip(":"))
    spelled = {item.value: old[item.start : item.end] for item in items}
    lines = (spelled.get(s) or json.dumps(s, ensure_ascii=old.isascii()) for s in split_lines(code))
    return opening + separator.join(lines) + closing


def _language(metadata: object) -> str:
    for section, key in (("kernelspec", "language"), ("language_info", "name")):
        table = metadata.get(section) if isinstance(metadata, dict) else None
        if isinstance(table, dict) and table.get(key):
            return str(table[key]).lower()
    return "python"  # Colab often does not say.


def _items(raw: str, opening: int) -> Iterator[_Value]:
    """The values in a valid array. In an object, keys and values take turns."""
    end = opening + 1
    while (gap := _PUNCTUATION.match(raw, end)) and raw[gap.end()] not in "]}":
        value, end = _DECODER.raw_decode(raw, gap.end())
        yield _Value(gap.end(), end, value)


def _members(raw: str, opening: int) -> dict[str, _Value]:
    items = _items(raw, opening)
    return {key.value: value for key, value in zip(items, items, strict=True)}
