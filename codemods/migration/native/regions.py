"""Gather the statements that need autocast into tight ``with`` blocks."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codemods.program.syntax import blocks, expressions, flatten, last_name, parts
from codemods.training.casts import Casts, is_backward
from codemods.training.effects import NO_GRAD

#: So many statements that need no autocast may lie between two that do, within one block.
_MAX_GAP = 5


@dataclass(frozen=True)
class Region:
    """Some statements of one block, or the ``hoisted`` arguments of one that cannot be cast."""

    statements: tuple[ast.stmt, ...]
    hoisted: tuple[ast.expr, ...] = ()

    @property
    def first(self) -> ast.stmt:
        return self.statements[0]

    @property
    def nodes(self) -> list[ast.expr]:
        if self.hoisted:
            return [node for value in self.hoisted for node in parts(value)]
        return [node for statement in flatten(self.statements) for node in expressions(statement)]


class Regions:
    def __init__(self, casts: Casts) -> None:
        self.casts, self.marks, self.ops = casts, casts.marks, casts.ops
        self.calls, self.program = casts.calls, casts.program
        routines = dict.fromkeys(map(self.program.routine, self.marks))
        self.found = [region for routine in routines for region in self._cover(routine.body)]

    def marked(self, region: Region) -> list[ast.stmt]:
        return [statement for statement in flatten(region.statements) if statement in self.marks]

    def code_under_autocast(self) -> list[ast.expr]:
        return self.casts.code_under_autocast([n for region in self.found for n in region.nodes])

    def _cover(self, block: Sequence[ast.stmt]) -> Iterator[Region]:
        run: list[ast.stmt] = []
        gap: list[ast.stmt] = []
        for statement in block:
            has_mark = any(inner in self.marks for inner in flatten([statement]))
            if has_mark and self._is_cast_whole(statement):
                run += [*gap, statement]
                gap = []
            elif run and not has_mark and self._may_join([*gap, statement]):
                gap.append(statement)
            else:
                yield from self._region(run)
                run, gap = [], []
                yield from self._inside(statement) if has_mark else ()
        yield from self._region(run)

    def _region(self, run: Sequence[ast.stmt]) -> Iterator[Region]:
        inner = [statement for statement in flatten(run) if statement in self.marks]
        if len(run) == 1 and len(inner) == 1 and run[0] not in self.marks:
            yield from self._inside(run[0])
        elif run:
            yield Region(tuple(run))

    def _inside(self, statement: ast.stmt) -> Iterator[Region]:
        if statement in self.marks:
            yield Region((statement,), tuple(self.casts.hoisted(statement)))
        for block in blocks(statement):
            yield from self._cover(block)

    def _is_cast_whole(self, statement: ast.stmt) -> bool:
        inner = list(flatten([statement]))
        if any(map(self.casts.interruption, inner)):
            return False
        idle = [s for s in inner if s not in self.marks and not blocks(s)]
        is_short = isinstance(statement, ast.If | ast.With) and self._may_join(idle)
        return statement in self.marks or is_short

    def _may_join(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether these, which need no autocast, are few and do the same under it."""
        inner = list(flatten(statements))
        tests = self.ops.effects.edits_weights, self.ops.may_lower, is_backward
        return len(inner) <= _MAX_GAP and not any(
            self.casts.interruption(s) or any(self.calls.does(s, test) for test in tests)
            for s in inner
        )

    def needs_cache_off(self, region: Region) -> bool:
        """Autocast keeps its copy of a weight until the block ends.

        That copy is stale once the weight is edited, and cut off from the graph if it was made
        under ``no_grad``.
        """
        nodes, find = region.nodes, self.calls.find
        if any(find(node, self.ops.effects.edits_weights) for node in nodes):
            return True
        is_training = self.casts.is_in_iteration(region.first)
        if not is_training or self.ops.effects.is_without_grad(region.first):
            return False
        own = [node for node in nodes if find(node, self.ops.may_lower)]
        is_mixed = len({self.ops.effects.is_without_grad(node) for node in own}) > 1
        below = self.calls.below(own)
        return is_mixed or any(
            self._is_cut_off(node) for code in below for node in self.calls.body(code)
        )

    def _is_cut_off(self, node: ast.expr) -> bool:
        if last_name(node) in (*NO_GRAD, "set_grad_enabled"):
            owner = self.program.statement(node)
            return not isinstance(owner, ast.With) or any(
                self.calls.does(inner, self.ops.may_lower) for inner in flatten(owner.body)
            )
        return self.ops.may_lower(node) and self.ops.effects.is_without_grad(node)
