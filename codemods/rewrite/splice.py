"""Hand libcst only the top-level statements that change, and splice the result back in.

That is several times faster than a whole file, and code that libcst would reject or print
differently is safe wherever it lies outside those statements.
"""

from __future__ import annotations

import ast
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

import libcst as cst

from codemods.analysis.module import Module
from codemods.edits import Edit, Wrap
from codemods.model import FileError
from codemods.rewrite.snippets import Snippets
from codemods.rewrite.transform import Transform
from codemods.source import split_lines


@dataclass
class _Chunk:
    """Lines ``start`` up to ``stop``, counted from 0, and the edits inside them."""

    start: int
    stop: int
    edits: list[Edit]


def apply(module: Module, edits: Iterable[Edit]) -> str:
    """The module's text after ``edits``. Equal edits count once. Raises FileError."""
    lines = list(module.source.lines)
    ends = Counter(line[len(line.rstrip("\r\n")) :] for line in lines if line[-1] in "\r\n")
    newline = ends.most_common(1)[0][0] if ends else "\n"
    open_end = lines[-1][-1] not in "\r\n"
    if open_end:
        lines[-1] += newline
    snippets = Snippets(module, newline, _indent_unit(module))
    for chunk in reversed(_chunks(module, list(dict.fromkeys(edits)))):
        try:
            lines[chunk.start : chunk.stop] = _rewrite(module, lines, chunk, snippets)
        except (cst.ParserSyntaxError, cst.CSTValidationError, RecursionError) as error:
            cause = f"libcst cannot rewrite this statement: {str(error).splitlines()[0]}"
            raise FileError(module.path, cause, chunk.edits[0].node.lineno) from error
    text = "".join(lines)
    return re.sub(r"(?:\r\n|\r|\n)\Z", "", text) if open_end else text


def _rewrite(module: Module, lines: list[str], chunk: _Chunk, snippets: Snippets) -> list[str]:
    # Between two extra statements, comments at either end stay with the code beside them.
    fence = f"pass{snippets.newline}"
    original = [fence, *lines[chunk.start : chunk.stop], fence]
    tree = cst.parse_module("".join(original))
    transform = Transform(module, chunk.edits, snippets, tree, line_offset=chunk.start - 1)
    edited = split_lines(transform.run().code)
    return _restore(original, split_lines(tree.code), edited)[1:-1]


def _restore(original: list[str], printed: list[str], edited: list[str]) -> list[str]:
    """Put back the lines that libcst prints differently although no edit touched them."""
    if printed == original or len(printed) != len(original):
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


def _chunks(module: Module, edits: Sequence[Edit]) -> list[_Chunk]:
    body = module.tree.body
    position = {statement: index for index, statement in enumerate(body)}

    def top(node: ast.AST) -> int:
        return next(position[n] for n in (node, *module.ancestors(node)) if n in position)

    def end(index: int) -> int:
        return body[index].end_lineno or 0

    spans = []
    for edit in edits:
        first = top(edit.node)
        last = top(edit.last) if isinstance(edit, Wrap) else first
        while first and body[first].lineno == end(first - 1):  # Joined by a semicolon.
            first -= 1
        while last + 1 < len(body) and body[last + 1].lineno == end(last):
            last += 1
        start = end(first - 1) if first else _header_length(module)
        # The blank lines that follow come along, so that a removal can close its gap.
        stop = end(last)
        while stop < len(module.source.lines) and not module.source.lines[stop].strip():
            stop += 1
        spans.append((start, stop, edit))

    chunks: list[_Chunk] = []
    for start, stop, _ in sorted(spans, key=lambda span: span[0]):
        if chunks and start <= chunks[-1].stop:
            chunks[-1].stop = max(chunks[-1].stop, stop)
        else:
            chunks.append(_Chunk(start, stop, []))
    for start, _, edit in spans:
        next(chunk for chunk in chunks if start < chunk.stop).edits.append(edit)
    return chunks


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
