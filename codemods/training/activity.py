"""Whether mixed precision has been set up by the time that a statement runs."""

from __future__ import annotations

import ast
from collections.abc import Collection

from codemods.program.program import Routine
from codemods.training.amp_runs import AmpRuns
from codemods.training.program_walk import ProgramWalk, States

_OFF, _ON = frozenset({False}), frozenset({True})


class Activity(ProgramWalk[bool]):
    def __init__(self, runs: AmpRuns, routines: Collection[Routine]) -> None:
        super().__init__(runs.calls, routines)
        self.runs = runs
        self._setups = {setup.call: setup for setup in runs.setups}
        setting_up = self.calls.above(self._setups)
        ends = [
            self.call(routine, _OFF)
            for routine in setting_up
            if isinstance(routine, ast.Module) or routine in self.callbacks()
        ]
        # A callback may run at any time after those, and so may a method that users call.
        later = self.merge(*ends) or _ON | _OFF
        for routine in self.callbacks():
            self.call(routine, later if routine not in setting_up else _OFF)

    def may_be_on(self, statement: ast.stmt) -> bool:
        return True in self.before.get(statement, ()) and not self.runs.is_off(statement)

    def is_always_on(self, statement: ast.stmt) -> bool:
        return self.before.get(statement) == _ON

    def assume(self, test: ast.expr, holds: bool, state: States[bool]) -> States[bool] | None:
        answer = self.runs.conditions.truth(test, {}, self.runs.answers)
        return None if answer == (not holds) else state

    def expression(self, node: ast.expr, states: States[bool]) -> States[bool]:
        if not (isinstance(node, ast.Call) and node in self._setups):
            return states
        return _ON if self._setups[node].is_always_on else _ON | states
