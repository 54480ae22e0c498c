"""Hide the statements that no edit concerns behind placeholders, and restore them afterwards.

libcst then reads a few lines in place of a file. That is many times faster, and code that libcst
would reject or print differently is safe wherever it is hidden. A placeholder is a string with as
many lines as the code that it stands for, so all other code keeps its position.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from codemods.edits import Code, Edit, Insert, Remove, Replace, Unwrap, Wrap
from codemods.files.source import line_end, split_lines
from codemods.program.module import Module


class Placeholders:
    def __init__(self, module: Module, lines: Sequence[str], edits: Sequence[Edit]) -> None:
        self._module, self._lines = module, lines
        self._mark = "hidden"
        while self._mark in module.source.text:
            self._mark += "_"
        self._hidden: list[str] = []
        #: Statements that libcst must see, and those of them that it must see all of.
        self._open: set[ast.AST] = set()
        self._whole: set[ast.AST] = set()
        for edit in edits:
            self._note(edit)

    def _note(self, edit: Edit) -> None:
        nodes: list[ast.AST] = [edit.node]
        if isinstance(edit, Wrap):
            block = self._module.block(edit.node)
            nodes = [*block[block.index(edit.node) : block.index(edit.last) + 1]]
        if isinstance(edit, Wrap | Unwrap | Remove | Replace):
            self._whole.update(nodes)
        if isinstance(edit, Insert | Replace) and isinstance(edit.code, Code):
            nodes += edit.code.parts
        for node in nodes:
            self._open.update((node, *self._module.ancestors(node)))

    def hide(self) -> list[str]:
        lines = list(self._lines)
        for start, stop in self._spans():
            code = "".join(lines[start:stop]).rstrip("\r\n")
            indent, ending = _indent(lines[start]), line_end(lines[stop - 1])
            breaks = "\n" * (stop - start - 1)
            placeholder = f'{indent}"""{self._mark}{len(self._hidden)}{breaks}"""{ending}'
            lines[start:stop] = split_lines(placeholder)
            self._hidden.append(code[len(indent) :])
        return lines

    def restore(self, text: str) -> str:
        pattern = rf'"""{self._mark}(\d+)\n*"""'
        text, count = re.subn(pattern, lambda match: self._hidden[int(match[1])], text)
        assert count == len(self._hidden), "hidden code is never removed or repeated"
        return text

    def _spans(self) -> Iterator[tuple[int, int]]:
        """The runs of whole lines to hide, counted from 0."""
        stack: list[ast.AST] = [self._module.tree]
        while stack:
            for block in _blocks(stack.pop()):
                if self._is_elif(block[0]):
                    stack += {block[0]} - self._whole
                    continue
                stack += (s for s in block if s in self._open and s not in self._whole)
                yield from self._spans_in(block)

    def _spans_in(self, block: Sequence[ast.stmt]) -> Iterator[tuple[int, int]]:
        rows: list[list[ast.stmt]] = []  # Statements joined by semicolons share their fate.
        for statement in block:
            if not rows or rows[-1][-1].end_lineno != statement.lineno:
                rows.append([])
            rows[-1].append(statement)
        for is_idle, group in groupby(rows, key=self._open.isdisjoint):
            run = [statement for row in group for statement in row]
            if is_idle and (start := self._start(run[0])) is not None:
                yield start, self._stop(run[-1], len(_indent(self._lines[start])))

    def _is_elif(self, statement: ast.stmt) -> bool:
        line = self._lines[statement.lineno - 1]
        return isinstance(statement, ast.If) and line.lstrip().startswith("elif")

    def _start(self, statement: ast.stmt) -> int | None:
        """None if the statement does not begin a line."""
        if decorators := getattr(statement, "decorator_list", None):
            start: int = decorators[0].lineno - 1
            return start if self._lines[start].lstrip().startswith("@") else None
        start = statement.lineno - 1
        if len(_indent(self._lines[start])) != statement.col_offset:
            return None
        while start and self._lines[start - 1].strip() == "\\":
            start -= 1
        return start

    def _stop(self, statement: ast.stmt, indent: int) -> int:
        """Comments that are indented under a statement go with it."""
        stop = statement.end_lineno or 0
        for index in range(stop, len(self._lines)):
            line = self._lines[index]
            if line.lstrip().startswith("#") and len(_indent(line)) > indent:
                stop = index + 1
            elif line.strip():
                break
        return stop


def _blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    for holder in (node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            if block := getattr(holder, name, None):
                yield block


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t\f"))]
