"""Fold the lines that a rewrite has made too long, at their brackets."""

from __future__ import annotations

import ast
import tokenize
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise

from codemods.files.diff import LineMap
from codemods.files.source import Source, line_end
from codemods.rewrite.snippets import shape


@dataclass
class _Brackets:
    """A pair of brackets on one line: the columns of what they hold, and of its commas."""

    start: int
    stop: int = 0
    #: False where a comma may be part of a lambda or a comprehension.
    is_list: bool = True
    commas: list[int] = field(default_factory=list)
    inner: list[_Brackets] = field(default_factory=list)


@dataclass
class _Layout:
    """Where one line can break."""

    #: The outermost pairs that open and close on it.
    brackets: list[_Brackets] = field(default_factory=list)
    #: The columns after the commas of a list that began on an earlier line.
    commas: list[int] = field(default_factory=list)
    #: A comment such as ``noqa`` is about its own line, and a string is data.
    stays_whole: bool = False
    is_continuation: bool = False


def fold(old: Source, new: Source, limit: int, step: str) -> str:
    """A line that was too long before stays as its author left it. ``step`` is one indent."""
    lines = list(new.lines)
    known = set(old.lines)
    long = [
        n for n, line in enumerate(lines, 1) if len(line.rstrip()) > limit and line not in known
    ]
    if not long or (meaning := shape(new.text)) is None:
        return new.text
    origins, layouts = LineMap(new, old), _layouts(lines)
    for number in long:
        line, origin = lines[number - 1], old.lines[origins.line(number) - 1]
        if len(origin.rstrip()) > limit and origin.split()[:1] == line.split()[:1]:
            continue
        if not new.command(number):
            pieces = _Folder(line.rstrip("\r\n"), limit, step).all(layouts[number])
            lines[number - 1] = (line_end(line) or "\n").join(pieces) + line_end(line)
    return "".join(lines) if shape("".join(lines)) == meaning else new.text


@dataclass
class _Folder:
    line: str
    limit: int
    step: str

    def all(self, layout: _Layout) -> list[str]:
        line = self.line
        indent = line[: len(line) - len(line.lstrip())]
        if layout.stays_whole:
            return [line]
        if not layout.is_continuation and (cut := _start_of_operation(line)):
            value = indent + self.step + line[cut:]
            if len(value) <= self.limit:
                return [f"{line[:cut]}(", value, f"{indent})"]
        cuts = [len(indent)]
        for cut, following in pairwise([*layout.commas, len(line)]):
            if (
                line[cut:].strip(" )]}:")
                and len(indent + line[cuts[-1] : following].strip()) > self.limit
            ):
                cuts.append(cut)
        spans = pairwise([*cuts, len(line)])
        return [piece for span in spans for piece in self.pieces(*span, indent, layout.brackets)]

    def pieces(
        self, start: int, stop: int, indent: str, brackets: Sequence[_Brackets]
    ) -> Iterator[str]:
        """The lines for the columns from ``start`` to ``stop``."""
        text = indent + self.line[start:stop].strip()
        pairs = [pair for pair in brackets if start < pair.start < pair.stop < stop]
        if len(text) <= self.limit or not pairs:
            yield text
            return
        pair = max(pairs, key=lambda pair: pair.stop - pair.start)
        yield indent + self.line[start : pair.start].strip()
        inside = indent + self.step
        cuts = [pair.start, pair.stop]
        if pair.is_list and len(inside + self.line[pair.start : pair.stop].strip()) > self.limit:
            cuts[1:1] = [cut for cut in pair.commas if self.line[cut : pair.stop].strip()]
        for first, last in pairwise(cuts):
            *above, final = self.pieces(first, last, inside, pair.inner)
            is_listed = len(cuts) > 2 and not final.endswith(",")
            yield from (*above, final + "," * is_listed)
        yield indent + self.line[pair.stop : stop].strip()


def _start_of_operation(line: str) -> int | None:
    """The column of the value that a line assigns or returns, if operators join its parts."""
    code = line.lstrip()
    with suppress(SyntaxError):
        match ast.parse(code).body:
            case [ast.Assign(value=value) | ast.Return(value=value)]:
                is_operation = isinstance(value, ast.IfExp | ast.BoolOp | ast.BinOp | ast.Compare)
                if value and is_operation and value.end_col_offset == len(code):
                    return len(line) - len(code) + value.col_offset
    return None


def _layouts(lines: Sequence[str]) -> dict[int, _Layout]:
    found: dict[int, _Layout] = defaultdict(_Layout)
    stack: list[tuple[int, _Brackets]] = []
    in_strings = 0
    plain = (line.rstrip("\r\n") + "\n" for line in lines)
    for token in tokenize.generate_tokens(plain.__next__):
        (number, column), kind = token.start, tokenize.tok_name[token.type]
        in_strings += kind.endswith("STRING_START") - kind.endswith("STRING_END")
        if kind == "COMMENT" or (kind == "STRING" and token.end[0] > number):
            found[number].stays_whole = found[token.end[0]].stays_whole = True
        if kind == "NL" and stack:
            found[number + 1].is_continuation = True
        if token.string in ("for", "lambda") and stack:
            stack[-1][1].is_list = False
        if in_strings or kind != "OP":
            continue
        if token.string in "([{":
            stack.append((number, _Brackets(column + 1)))
        elif token.string == "," and stack:
            opened, pair = stack[-1]
            (pair if opened == number else found[number]).commas.append(column + 1)
        elif token.string in ")]}":
            opened, pair = stack.pop()
            pair.stop = column
            if opened != number:
                found[opened].brackets += pair.inner
            elif stack and stack[-1][0] == number:
                stack[-1][1].inner.append(pair)
            else:
                found[number].brackets.append(pair)
    return found
