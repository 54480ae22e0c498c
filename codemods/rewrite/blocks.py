"""Make the edits that add, remove or move whole statements, and keep the comments in place."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import dropwhile
from typing import Any, TypeAlias

import libcst as cst

from codemods.edits import Edit, Insert, Remove, Replace, Unwrap, Wrap
from codemods.rewrite.snippets import Snippets

Statement: TypeAlias = cst.SimpleStatementLine | cst.BaseCompoundStatement
#: Comments and blank lines count as lines of their own until a block is put together again.
Line: TypeAlias = Statement | cst.EmptyLine


@dataclass
class _Slot:
    """What stands in the place of one old statement."""

    node: ast.AST | None
    gap: list[cst.EmptyLine]
    lines: list[Line]
    before: list[Line] = field(default_factory=list)
    after: list[Line] = field(default_factory=list)

    def __iter__(self) -> Iterator[Line]:
        return iter([*self.gap, *self.before, *self.lines, *self.after])


class Blocks:
    def __init__(
        self,
        ast_nodes: Mapping[cst.CSTNode, ast.AST],
        edits: Mapping[ast.AST, Sequence[Edit]],
        snippets: Snippets,
        default_indent: str,
    ) -> None:
        self.ast_nodes, self.edits, self.snippets = ast_nodes, edits, snippets
        self.default_indent = default_indent
        self.emptied: set[cst.CSTNode] = set()
        wraps = [edit for group in edits.values() for edit in group if isinstance(edit, Wrap)]
        self.wrap_ends: set[ast.AST] = {end for edit in wraps for end in (edit.node, edit.last)}

    def leave(self, original: Any, updated: Any) -> Any:
        if isinstance(original, cst.Module | cst.IndentedBlock):
            return self._block(original, updated, original.body, updated.body)
        if isinstance(original, cst.SimpleStatementSuite):
            return self._suite(original, updated)
        if isinstance(original, cst.If) and original.orelse is not None:
            return updated.with_changes(orelse=self._else(original.orelse, updated.orelse))
        return updated

    def _edits(self, cst_node: cst.CSTNode) -> Sequence[Edit]:
        return self.edits.get(self.ast_nodes[cst_node], ()) if cst_node in self.ast_nodes else ()

    def _touched(self, statement: cst.CSTNode) -> bool:
        small = isinstance(statement, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        return any(
            s in self.ast_nodes for s in (getattr(statement, "body", ()) if small else [statement])
        )

    def _else(self, original: cst.If | cst.Else, updated: Any) -> Any:
        """An ``elif`` is in no block, and an ``else`` with nothing left in it goes."""
        if isinstance(original, cst.Else):
            return None if original.body in self.emptied and not _comments(updated) else updated
        for edit in self._edits(original):
            if isinstance(edit, Remove):
                return None
            if isinstance(edit, Unwrap):
                body, footer = _attach(_unwrapped(updated, edit))
                block = cst.IndentedBlock(body, footer=footer, indent=self.snippets.indent)
                return cst.Else(block, leading_lines=updated.leading_lines)
        return updated

    def _suite(self, original: cst.SimpleStatementSuite, updated: Any) -> Any:
        """``if x: y`` stays on one line for as long as its body is a single plain statement."""
        if not self._touched(original):
            return updated
        old = cst.SimpleStatementLine(original.body)
        new = cst.SimpleStatementLine(updated.body, trailing_whitespace=updated.trailing_whitespace)
        block = self._block(
            original, cst.IndentedBlock([], indent=self.snippets.indent), [old], [new]
        )
        only, *rest = block.body
        if rest or only.leading_lines or not isinstance(only, cst.SimpleStatementLine):
            return block
        return updated.with_changes(body=only.body)

    def _block(
        self, original: cst.CSTNode, updated: Any, old: Sequence[Any], new: Sequence[Any]
    ) -> Any:
        if not any(map(self._touched, old)):
            return updated
        slots = [slot for pair in zip(old, new, strict=True) for slot in self._slots(*pair)]
        indent = getattr(updated, "indent", self.snippets.indent) or self.default_indent
        self._wrap(slots, indent)
        _close_gaps(slots, isinstance(original, cst.Module))
        body, footer = _attach([line for slot in slots for line in slot])
        if isinstance(original, cst.Module):
            body = _set_off_definitions(slots, body)
        if not body:
            self.emptied.add(original)
            body, footer = [cst.SimpleStatementLine([cst.Pass()], leading_lines=footer)], []
        return updated.with_changes(body=body, footer=[*footer, *updated.footer])

    def _slots(self, original: Statement, updated: Statement) -> Iterator[_Slot]:
        if not (isinstance(original, cst.SimpleStatementLine) and self._touched(original)):
            yield self._slot(original, updated)
            return
        assert isinstance(updated, cst.SimpleStatementLine)
        if len(updated.body) == 1:
            yield self._slot(original.body[0], updated)
            return
        slots = list(self._split(original, updated))
        kept = [self._small_statement(slot) for slot in slots]
        has_new_lines = sum(len([*s]) for s in slots) != len(updated.leading_lines) + len(slots)
        if has_new_lines or not all(kept):
            yield from slots  # `a; b` becomes two lines.
            return
        pairs = zip(kept, updated.body, strict=True)
        body = [new.with_changes(semicolon=old.semicolon) for new, old in pairs]
        yield self._slot(original, updated.with_changes(body=body))

    def _split(
        self, original: cst.SimpleStatementLine, updated: cst.SimpleStatementLine
    ) -> Iterator[_Slot]:
        for old, new in zip(original.body, updated.body, strict=True):
            line = cst.SimpleStatementLine([new.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)])
            if old is original.body[0]:
                line = line.with_changes(leading_lines=updated.leading_lines)
            if old is original.body[-1]:
                line = line.with_changes(trailing_whitespace=updated.trailing_whitespace)
            yield self._slot(old, line)

    def _small_statement(self, slot: _Slot) -> Any:
        """What is in a slot, if that can still stand between semicolons."""
        line = slot.lines[-1] if slot.lines and slot.node not in self.wrap_ends else None
        if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1:
            return line.body[0]
        return None

    def _slot(self, cst_node: cst.CSTNode, statement: Statement) -> _Slot:
        leading = list(statement.leading_lines)
        # Only the comments that touch a statement are about it.
        cut = max((i + 1 for i, line in enumerate(leading) if not line.comment), default=0)
        bare = statement.with_changes(leading_lines=())
        slot = _Slot(self.ast_nodes.get(cst_node), leading[:cut], [])
        lines: Sequence[Line] = [bare]
        for edit in self._edits(cst_node):
            if isinstance(edit, Insert):
                (slot.after if edit.after else slot.before).extend(self._parse(edit))
            elif isinstance(edit, Replace):
                lines = _replaced(bare, self._parse(edit))
            elif isinstance(edit, Unwrap):
                lines = _unwrapped(bare, edit)
            elif isinstance(edit, Remove) and edit.node is slot.node:
                lines = []
        slot.lines = [*leading[cut:], *lines]
        return slot

    def _parse(self, edit: Insert | Replace) -> list[Any]:
        return self.snippets.statements(edit.code)

    def _wrap(self, slots: list[_Slot], indent: str) -> None:
        place = {slot.node: index for index, slot in enumerate(slots) if slot.node}
        wraps = [e for node in place for e in self.edits.get(node, ()) if isinstance(e, Wrap)]
        for edit in sorted(wraps, key=lambda edit: place[edit.last] - place[edit.node]):
            first, *rest = inside = slots[place[edit.node] : place[edit.last] + 1]
            after, inside[-1].after = inside[-1].after, []
            body, footer = _attach([*first.lines, *(line for slot in rest for line in slot)])
            [header] = self.snippets.statements(f"with {edit.item}: pass")
            block = cst.IndentedBlock(body, footer=footer, indent=indent)
            first.lines = [cst.ensure_type(header, cst.With).with_changes(body=block)]
            for slot in rest:
                slot.gap, slot.before, slot.lines, slot.after = [], [], [], []
            inside[-1].after = after


def _close_gaps(slots: Sequence[_Slot], top_level: bool) -> None:
    """Where a statement is gone, the wider of the gaps above and below it stays."""
    carried: list[cst.EmptyLine] | None = None
    at_start = not top_level
    for slot in slots:
        if carried is not None:
            if any(line.comment for line in (*carried, *slot.gap)):
                slot.gap = [*carried, *dropwhile(lambda line: not line.comment, slot.gap)]
            elif at_start or len(carried) > len(slot.gap):
                slot.gap = carried
            carried = None
        if slot.before or slot.lines or slot.after:
            at_start = False
        elif slot.node is not None and (slot.gap or at_start):
            carried, slot.gap = slot.gap, []
    if carried and any(line.comment for line in carried):
        slots[-1].gap = carried


def _set_off_definitions(slots: Sequence[_Slot], body: list[Statement]) -> list[Statement]:
    """Two blank lines on either side of a new function or class at the top level."""
    inserted = {line for slot in slots for line in (*slot.before, *slot.after)}
    statements = [line for slot in slots for line in slot if not isinstance(line, cst.EmptyLine)]
    is_new = [s in inserted and isinstance(s, cst.FunctionDef | cst.ClassDef) for s in statements]
    gap = [cst.EmptyLine(indent=False)] * 2
    spaced = body[:1]
    for index, statement in enumerate(body[1:], start=1):
        lines = list(statement.leading_lines)
        if is_new[index - 1]:
            lines = [*gap, *dropwhile(lambda line: not line.comment, lines)]
        if is_new[index]:
            lines = [*reversed([*dropwhile(lambda line: not line.comment, lines[::-1])]), *gap]
        spaced.append(statement.with_changes(leading_lines=lines))
    return spaced


def _attach(lines: Sequence[Line]) -> tuple[list[Statement], list[cst.EmptyLine]]:
    """Hang comments and blank lines on the next statement. Those left over are returned."""
    statements: list[Statement] = []
    pending: list[cst.EmptyLine] = []
    for line in lines:
        if isinstance(line, cst.EmptyLine):
            pending.append(line)
        else:
            statements.append(line.with_changes(leading_lines=[*pending, *line.leading_lines]))
            pending = []
    return statements, pending


def _replaced(old: Statement, new: list[Statement]) -> list[Line]:
    """The comment that ends the old line ends the first new one; any others go above."""
    if isinstance(old, cst.SimpleStatementLine) and isinstance(new[0], cst.SimpleStatementLine):
        new[0] = new[0].with_changes(trailing_whitespace=old.trailing_whitespace)
    return [*_missing_comments(old, new), *new]


def _unwrapped(old: Any, edit: Unwrap) -> list[Line]:
    if isinstance(old, cst.Try | cst.TryStar):
        return [*_contents(old.body), *(_contents(old.orelse.body) if old.orelse else [])]
    kept: list[Line] = []
    if edit.keep == "body":
        kept = _contents(old.body)
    elif isinstance(old.orelse, cst.If):
        kept = [old.orelse]
    elif old.orelse is not None:
        kept = _contents(old.orelse.body)
    return [*_missing_comments(old, kept), *kept]


def _contents(suite: cst.BaseSuite) -> list[Line]:
    if isinstance(suite, cst.SimpleStatementSuite):
        line = cst.SimpleStatementLine(suite.body, trailing_whitespace=suite.trailing_whitespace)
        lines: list[Any] = [line]
    else:
        lines = [*suite.body, *cst.ensure_type(suite, cst.IndentedBlock).footer]
    first = lines[0]
    if isinstance(first, cst.SimpleStatementLine) and isinstance(first.body[0], cst.Pass):
        lines[:1] = first.leading_lines  # It only held the block open.
    return lines


def _missing_comments(old: cst.CSTNode, new: Sequence[Line]) -> list[cst.EmptyLine]:
    kept = {comment.value for line in new for comment in _comments(line)}
    return [cst.EmptyLine(comment=c) for c in _comments(old) if c.value not in kept]


def _comments(node: cst.CSTNode) -> list[cst.Comment]:
    if isinstance(node, cst.Comment):
        return [node]
    return [comment for child in node.children for comment in _comments(child)]
