"""Walk a program as it would run, into the functions that lead to some calls."""

from __future__ import annotations

import ast
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection
from typing import TypeAlias, TypeVar

from codemods.program.calls import Calls
from codemods.program.control_flow import Walk
from codemods.program.program import Routine
from codemods.program.scopes import Comprehension
from codemods.program.syntax import expressions

StateT = TypeVar("StateT")
#: All that may be the case at one point.
States: TypeAlias = frozenset[StateT]


class ProgramWalk(Walk[States[StateT]]):
    loops_run = True  # No script trains on an empty data set.

    def __init__(self, calls: Calls, routines: Collection[Routine]) -> None:
        super().__init__()
        self.calls, self.program, self.routines = calls, calls.program, routines
        #: The states in which each statement is reached, in the order first reached.
        self.before: dict[ast.stmt, States[StateT]] = defaultdict(frozenset)
        self._results: dict[tuple[Routine, States[StateT]], list[States[StateT] | None]] = {}

    @abstractmethod
    def expression(self, node: ast.expr, states: States[StateT]) -> States[StateT]:
        """The effect of one expression, apart from the routines that it enters."""

    def join(self, left: States[StateT], right: States[StateT]) -> States[StateT]:
        return left | right

    def callbacks(self) -> list[Routine]:
        """The functions that code which we cannot see may call."""
        return [
            routine
            for routine in self.routines
            if not isinstance(routine, ast.Module)
            and (not self.calls.callers(routine) or self.calls.escapes(routine))
        ]

    def entered(self, node: ast.expr) -> list[Routine]:
        targets = self.calls.targets(node) if isinstance(node, ast.Call) else []
        return [function for function in targets if function in self.routines]

    def evaluate(self, statement: ast.stmt, state: States[StateT]) -> States[StateT] | None:
        self.before[statement] |= state
        for node in expressions(statement):
            after = self._run(node, state)
            if after is None:
                return None
            if after != state and self._is_optional(node):
                after |= state | (self._run(node, after) or after)
            state = after
        return state

    def _is_optional(self, node: ast.expr) -> bool:
        """Whether it may run never or often when its statement runs once."""
        kinds = Comprehension | ast.Lambda | ast.IfExp | ast.BoolOp
        return any(isinstance(outer, kinds) for outer in self.program.ancestors(node))

    def _run(self, node: ast.expr, states: States[StateT]) -> States[StateT] | None:
        if not (entered := self.entered(node)):
            return self.expression(node, states)
        assert isinstance(node, ast.Call)
        results = [self.call(routine, states) for routine in entered]
        is_sure = len(entered) == len(self.calls.targets(node))
        return self.merge(*results, None if is_sure else self.expression(node, states))

    def call(self, routine: Routine, states: States[StateT]) -> States[StateT] | None:
        key = routine, states
        if key not in self._results:
            self._results[key] = [states, None]  # What a recursive call sees.
            outer, self.jumps[ast.Raise] = self.jumps[ast.Raise], None
            self._results[key] = [self.body(routine.body, states), self.jumps[ast.Raise]]
            self.jumps[ast.Raise] = outer
        returned, raised = self._results[key]
        self.jump(ast.Raise, raised)
        return returned
