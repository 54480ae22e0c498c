"""Find and replace the code in a notebook's JSON, and leave every other character as it is."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from codemods.files.source import split_lines

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[ \t\r\n,:]*")


class _Value(NamedTuple):
    start: int
    end: int
    value: Any


class CodeCell(NamedTuple):
    #: Counted from 1 over cells of all types, as a reader would count them.
    number: int
    code: str
    execution_count: int


def code_cells(raw: str) -> list[CodeCell]:
    """The Python cells. Raises ValueError, with the reason, for what is not a notebook."""
    document = json.loads(raw)
    if not isinstance(document, dict) or not isinstance(document.get("cells"), list):
        raise ValueError("it has no list of cells (only format 4 is read)")
    if not _language(document.get("metadata")).startswith(("python", "ipython")):
        return []
    cells = []
    for number, cell in enumerate(document["cells"], 1):
        if not isinstance(cell, dict):
            raise ValueError(f"cell {number} is not an object")
        if cell.get("cell_type") == "code" and "source" in cell:
            lines = cell["source"] if isinstance(cell["source"], list) else [cell["source"]]
            if not all(isinstance(line, str) for line in lines):
                raise ValueError(f"the source of cell {number} is not text")
            count = cell.get("execution_count")
            cells.append(CodeCell(number, "".join(lines), count if isinstance(count, int) else 0))
    return cells


def places(raw: str, cells: Sequence[CodeCell]) -> list[slice]:
    """Where the value of each cell's "source" lies."""
    if not cells:
        return []
    starts = [cell.start for cell in _items(raw, _members(raw, raw.index("{"))["cells"].start)]
    sources = (_members(raw, starts[cell.number - 1])["source"] for cell in cells)
    return [slice(source.start, source.end) for source in sources]


def source_value(raw: str, place: slice, code: str) -> str:
    """The JSON for new code in a cell, laid out and escaped like the old."""
    old = raw[place]
    if old.startswith('"'):
        return json.dumps(code, ensure_ascii=old.isascii())
    items = list(_items(old, 0))
    if not items or not code:
        return json.dumps(split_lines(code))
    opening, closing = old[: items[0].start], old[items[-1].end :]
    if len(items) > 1:
        separator = old[items[0].end : items[1].start]
    else:  # On one line, a comma is followed by what follows the colon.
        separator = "," + (opening[1:] or raw[place.start - 1].strip(":"))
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
