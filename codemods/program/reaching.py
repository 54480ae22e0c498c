"""Which assignments to a local variable can be the last one before a use."""

from __future__ import annotations

import ast
from collections import defaultdict
from typing import TypeAlias

from codemods.program.control_flow import Walk
from codemods.program.program import Program, Routine
from codemods.program.syntax import expressions, is_store

_Bindings: TypeAlias = frozenset[ast.AST]


def reaching(program: Program, use: ast.Name) -> list[ast.AST]:
    """For a variable of another scope, all that bind it."""
    bindings, routine = program.definitions(use), program.routine(use)
    if len(bindings) < 2 or any(program.routine(node) is not routine for node in bindings):
        return bindings
    last = program.cached(_Assignments, routine, tuple(bindings)).before[program.statement(use)]
    return [node for node in bindings if node in last]


class _Assignments(Walk[_Bindings]):
    def __init__(self, program: Program, routine: Routine, bindings: tuple[ast.AST, ...]) -> None:
        super().__init__()
        self.bindings = frozenset(bindings)
        self.before: dict[ast.stmt, _Bindings] = defaultdict(frozenset)
        self.body(routine.body, frozenset(node for node in bindings if not is_store(node)))

    def join(self, left: _Bindings, right: _Bindings) -> _Bindings:
        return left | right

    def evaluate(self, statement: ast.stmt, state: _Bindings) -> _Bindings:
        self.before[statement] |= state
        return self.bindings.intersection(expressions(statement)) or state
