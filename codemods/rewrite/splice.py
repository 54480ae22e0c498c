"""Hand libcst the code that changes, and splice the result back into the file's own text."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

import libcst as cst

from codemods.edits import Edit
from codemods.files.source import ASYNC, line_end, split_lines
from codemods.findings import FileError
from codemods.program.module import Module
from codemods.rewrite import long_lines
from codemods.rewrite.placeholders import Placeholders
from codemods.rewrite.snippets import Snippets
from codemods.rewrite.transform import Transform


def apply(module: Module, edits: Iterable[Edit], line_length: int | None = None) -> str:
    """The module's text after ``edits``. Equal edits count once. Raises FileError."""
    edits = list(dict.fromkeys(edits))
    if not edits:
        return module.source.text
    masked = module.source.masked()
    lines = split_lines(masked)
    ends = Counter(filter(None, map(line_end, lines)))
    newline = ends.most_common(1)[0][0] if ends else "\n"
    open_end = not line_end(lines[-1])
    if open_end:
        lines[-1] += newline
    placeholders = Placeholders(module, lines, edits)
    try:
        edited = _rewrite(module, placeholders.hide(), edits, newline)
    except (cst.ParserSyntaxError, cst.CSTValidationError) as error:
        cause = f"libcst cannot handle the code here: {' '.join(str(error).split()[:20])}"
        raise FileError(module.path, cause, edits[0].node.lineno) from error
    text = placeholders.restore("".join(edited))
    if masked != module.source.text:
        text = text.replace(ASYNC, "async")
    if line_length:
        new = module.source.with_text(text)
        text = long_lines.fold(module.source, new, line_length, _indent_unit(module))
    return re.sub(r"(?:\r\n|\r|\n)\Z", "", text) if open_end else text


def _rewrite(module: Module, lines: list[str], edits: Sequence[Edit], newline: str) -> list[str]:
    header = _header_length(module)
    # Between two extra statements, comments at either end stay with the code beside them.
    fence = f"pass{newline}"
    original = [fence, *lines[header:], fence]
    tree = cst.parse_module("".join(original))
    printed = split_lines(tree.code)
    if len(printed) != len(original):
        raise FileError(module.path, "libcst would lose lines here", edits[0].node.lineno)
    snippets = Snippets(module, newline, _indent_unit(module))
    transform = Transform(module, edits, snippets, tree, line_offset=header - 1)
    edited = split_lines(transform.run().code)
    return [*lines[:header], *_restore(original, printed, edited)[1:-1]]


def _restore(original: list[str], printed: list[str], edited: list[str]) -> list[str]:
    """Put back the lines that libcst prints differently although no edit touched them."""
    if printed == original:
        return edited
    keys = [[line.lstrip() for line in side] for side in (printed, edited)]
    for old, new, size in SequenceMatcher(
        None, keys[0], keys[1], autojunk=False
    ).get_matching_blocks():
        for i, j in zip(range(old, old + size), range(new, new + size), strict=True):
            if edited[j] == printed[i]:
                edited[j] = original[i]
            elif original[i] != printed[i]:
                edited[j] = edited[j].removesuffix(keys[1][j]) + original[i].lstrip()
    return edited


def _header_length(module: Module) -> int:
    """The lines above the first statement. A shebang or a coding cookie must stay on top."""
    lines = module.source.lines
    return next(i for i, line in enumerate(lines) if line.strip() and line.lstrip()[0] != "#")


def _indent_unit(module: Module) -> str:
    for statement in module.tree.body:
        for inner in getattr(statement, "body", [])[:1]:
            indent: str = module.source.lines[inner.lineno - 1][: inner.col_offset]
            if indent.isspace():
                return indent
    return "    "
