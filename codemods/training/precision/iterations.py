"""Which code runs as part of a training iteration, and which runs around the iterations."""

from __future__ import annotations

import ast
from collections.abc import Collection
from functools import cache

from codemods.program.calls import Calls
from codemods.program.program import Routine, closure


class Iterations:
    """An iteration is one pass of the innermost loop around a backward pass or a step."""

    def __init__(
        self, calls: Calls, backwards: Collection[ast.Call], steps: Collection[ast.Call]
    ) -> None:
        self.calls, self.program = calls, calls.program
        self.backwards, self._training = backwards, calls.above(backwards)
        self._has_own_loop = cache(self._find_own_loop)
        #: The backward passes and steps, and the calls that lead to one with no loop on the way.
        self.ways = closure([*backwards, *steps], self._callers_outside_loops)
        self._scopes = {
            next(iter(self.program.loops(way)), None) or self.program.routine(way)
            for way in self.ways
        }
        self.contains = cache(self._contains)

    def _callers_outside_loops(self, call: ast.Call) -> list[ast.Call]:
        routine = self.program.routine(call)
        if self.program.loops(call) or isinstance(routine, ast.Module):
            return []
        return [] if self._has_own_loop(routine) else self.calls.callers(routine)

    def _find_own_loop(self, routine: Routine) -> bool:
        """Then a step outside it only flushes what the last iterations left."""
        return any(
            self.program.loops(node) and self._leads_to_backward(node)
            for node in self.calls.body(routine)
            if isinstance(node, ast.Call)
        )

    def _contains(self, node: ast.AST) -> bool:
        loops = (loop for loop in self.program.loops(node) if loop in self._scopes)
        if any(
            isinstance(loop, ast.While) or not self.program.contains(loop.iter, node)
            for loop in loops
        ):
            return True
        routine = self.program.routine(node)
        return routine in self._scopes and not self._has_own_loop(routine)

    def nodes(self) -> list[ast.expr]:
        """The expressions of the iterations, without the code that they call."""
        routines = dict.fromkeys(map(self.program.routine, self.ways))
        return [n for routine in routines for n in self.calls.body(routine) if self.contains(n)]

    def _leads_to_backward(self, call: ast.Call) -> bool:
        return call in self.backwards or any(f in self._training for f in self.calls.targets(call))
