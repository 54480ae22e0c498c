"""Gather the statements that need autocast into ``with`` blocks."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from codemods.migration.obstacle import Obstacle
from codemods.program.scopes import Function
from codemods.program.syntax import blocks, expressions, flatten, last_name, parts
from codemods.training.precision.casts import Casts
from codemods.training.precision.effects import NO_GRAD

#: In a driver, so many statements that need no autocast may lie between two that do, in one block.
_MAX_GAP = 8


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

    def _has_mark(self, statement: ast.stmt) -> bool:
        return any(inner in self.marks for inner in flatten([statement]))

    def _cover(self, block: Sequence[ast.stmt]) -> Iterator[Region]:
        run: list[ast.stmt] = []
        gap: list[ast.stmt] = []
        for statement in block:
            has_mark, interrupts = self._has_mark(statement), self.casts.interrupts(statement)
            if has_mark and not interrupts and self._is_cast_whole(statement):
                run += [*gap, statement]
                gap = []
            elif run and not (has_mark or interrupts) and self._may_join([*gap, statement]):
                gap.append(statement)
            else:
                yield from self._region(run)
                run, gap = [], []
                yield from self._inside(statement) if has_mark else ()
        yield from self._region(run)

    def _region(self, run: Sequence[ast.stmt]) -> Iterator[Region]:
        if (
            len(run) == 1
            and run[0] not in self.marks
            and len(inner := [*self._inside(run[0])]) == 1
        ):
            yield from inner
        elif run:
            yield Region(tuple(run))

    def _inside(self, statement: ast.stmt) -> Iterator[Region]:
        if statement in self.marks:
            if (hoisted := self.casts.hoisted(statement)) is None:
                raise Obstacle(
                    statement,
                    "this statement runs a forward pass and also computes or applies gradients, "
                    "and only the first may be under autocast",
                    "split it in two",
                )
            yield Region((statement,), tuple(hoisted))
        for block in blocks(statement):
            yield from self._cover(block)

    def _is_cast_whole(self, statement: ast.stmt) -> bool:
        idle = [s for s in flatten([statement]) if s not in self.marks and not blocks(s)]
        return statement in self.marks or self._may_join(idle)

    def _may_join(self, statements: Sequence[ast.stmt]) -> bool:
        """A function that evaluates gets one block. A driver does much else."""
        inner = list(flatten(statements))
        if any(isinstance(statement, Function | ast.ClassDef) for statement in inner):
            return False
        return len(inner) <= _MAX_GAP or self.program.routine(inner[0]) not in self.casts.drivers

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
        return is_mixed or any(find(node, self._is_cut_off) for node in own)

    def _is_cut_off(self, node: ast.expr) -> bool:
        if last_name(node) in (*NO_GRAD, "set_grad_enabled"):
            owner = self.program.statement(node)
            return not isinstance(owner, ast.With) or any(
                self.calls.does(inner, self.ops.may_lower) for inner in flatten(owner.body)
            )
        return self.ops.may_lower(node) and self.ops.effects.is_without_grad(node)
