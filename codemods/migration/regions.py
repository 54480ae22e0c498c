"""Gather the statements that need autocast into as few ``with`` blocks as is safe."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from codemods.migration.forwards import Forwards
from codemods.migration.operations import NO_GRAD
from codemods.migration.training import Unit
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.program.syntax import blocks, calls, flatten, is_store, last_name, receiver
from codemods.training.obstacle import Obstacle


@dataclass(frozen=True)
class Region:
    statements: Sequence[ast.stmt]
    unit: Unit
    #: In torch 2.4 and older, a weight first cast under ``no_grad`` stays cut off from the graph.
    needs_cache_off: bool


class Regions:
    def __init__(self, forwards: Forwards) -> None:
        self.marks, self.arguments, self.ops = forwards.marks, forwards.arguments, forwards.ops
        self.calls, self.program = forwards.calls, forwards.program
        routines = dict.fromkeys(map(self.program.routine, self.marks))
        self.found = [region for routine in routines for region in self._cover(routine.body)]
        self.inside = dict.fromkeys(s for region in self.found for s in flatten(region.statements))
        #: Those, and the statements whose loss may get a block of its own just before them.
        self.cast = dict.fromkeys(
            [*self.inside, *forwards.backwards, *map(self.program.statement, self.arguments)]
        )

    def covers(self, node: ast.AST, seen: Collection[Routine] = ()) -> bool:
        """Whether a node is under autocast however it is reached."""
        routine = self.program.routine(node)
        if self.program.statement(node) in self.inside or routine in seen:
            return True
        outer = [node, *self.program.ancestors(node)]
        if any(part in self.arguments or _is_scale_loss(part) for part in outer):
            return True
        if not isinstance(routine, Function) or self.calls.escapes(routine):
            return False
        callers = self.calls.callers(routine)
        return bool(callers) and all(self.covers(call, [*seen, routine]) for call in callers)

    def _cover(self, block: Sequence[ast.stmt]) -> Iterator[Region]:
        run: list[ast.stmt] = []
        for statement in block:
            has_mark = self._has_mark(statement)
            if not (run or has_mark):
                continue
            blocker = next(filter(None, map(self.ops.interruption, flatten([statement]))), None)
            if blocker and statement in self.marks:
                raise Obstacle(
                    blocker,
                    "this statement runs a forward pass and also computes or applies gradients, "
                    "and only the first may be under autocast",
                    "split it in two",
                )
            if blocker or (statement not in self.marks and self._edits_weights(statement)):
                yield from self._region(run)
                yield from self._nested(statement)
                run = []
            else:
                run.append(statement)
        yield from self._region(run)

    def _nested(self, statement: ast.stmt) -> Iterator[Region]:
        for block in blocks(statement):
            yield from self._cover(block)

    def _has_mark(self, statement: ast.stmt) -> bool:
        return any(inner in self.marks for inner in flatten([statement]))

    def _edits_weights(self, statement: ast.stmt) -> bool:
        """Autocast keeps its fp16 copy of a weight until the block ends."""
        return any(self.calls.does(inner, _is_weight_edit) for inner in flatten([statement]))

    def _region(self, run: list[ast.stmt]) -> Iterator[Region]:
        while run and not self._has_mark(run[-1]):
            run.pop()
        inner = list(flatten(run))
        marked = [statement for statement in inner if statement in self.marks]
        is_compound = len(run) == 1 and run[0] not in self.marks
        if is_compound and (len(marked) == 1 or not isinstance(run[0], ast.If)):
            yield from self._nested(run[0])
        elif run:
            yield Region(run, self.marks[marked[0]], self._mixes_grad_modes(inner))

    def _mixes_grad_modes(self, statements: Sequence[ast.stmt]) -> bool:
        """Whether a weight may be used without gradients and then with them."""
        tests = self.ops.is_forward, self.ops.is_opaque
        runs = [s for s in statements if any(self.calls.does(s, test) for test in tests)]
        modes = (s for s in statements if self._turns_grad_off(s))
        return len(runs) > 1 and any(run in flatten([mode]) for mode in modes for run in runs)

    def _turns_grad_off(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.With):
            return any(_is_no_grad(item.context_expr) for item in statement.items)
        callees = (f for call in calls(statement) for f in self.calls.targets(call))
        is_decorated = any(_is_no_grad(d) for callee in callees for d in callee.decorator_list)
        runs_model = self.calls.does(statement, self.ops.is_forward)
        return bool(runs_model and (is_decorated or self.calls.does(statement, _is_no_grad)))


def _is_scale_loss(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and last_name(node) == "scale_loss"


def _is_no_grad(node: ast.expr) -> bool:
    return last_name(node) in NO_GRAD


def _is_weight_edit(node: ast.expr) -> bool:
    name = last_name(node)
    if isinstance(node, ast.Call):
        is_weight = last_name(receiver(node)) in ("data", "weight", "p", "param")
        return (is_weight and name.endswith("_")) or name == "load_state_dict"
    return name == "data" and isinstance(node, ast.Attribute) and is_store(node)
