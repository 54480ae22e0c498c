"""Which setup has run by the time that a statement does."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection
from typing import TypeAlias

from codemods.program import binding
from codemods.program.conditions import Facts, conjuncts, guards
from codemods.program.control_flow import Walk
from codemods.program.program import Routine
from codemods.program.scopes import Function
from codemods.program.syntax import calls, is_constant
from codemods.training.precision.amp_runs import AmpRuns
from codemods.training.precision.setups import Setup

#: Each setup that may be the last to have run. None stands for no setup so far.
Latest: TypeAlias = frozenset[Setup | None]
_NONE: Latest = frozenset({None})


class Activity(Walk[Latest]):
    """Walks the program into ``routines``, as it would run if the ``facts`` hold."""

    loops_run = True  # No script trains on an empty data set.

    def __init__(self, runs: AmpRuns, routines: Collection[Routine], facts: Facts) -> None:
        super().__init__()
        self.runs, self.routines = runs, routines
        self.facts = {**facts, "builtins.__name__ == '__main__'": True}
        self.calls, self.program = runs.calls, runs.program
        #: Empty for a statement that is not reached.
        self.before: dict[ast.stmt, Latest] = defaultdict(frozenset)
        self._setups = {setup.call: setup for setup in runs.setups}
        self._results: dict[tuple[Routine, Latest], Latest | None] = {}
        setting_up = self.calls.above(self._setups)
        entries = [routine for routine in routines if self._is_entry(routine)]
        ends = [self._call(routine, _NONE) for routine in entries if routine in setting_up]
        # A callback may run at any time after those. Users may also call a method before them.
        later = self.merge(*ends) or frozenset([None, *runs.setups])
        for routine in entries:
            if isinstance(routine, Function) and routine not in setting_up:
                self._call(routine, later | _NONE if self.program.class_of(routine) else later)

    def _is_entry(self, routine: Routine) -> bool:
        """Whether code that we cannot see may start it."""
        if isinstance(routine, ast.Module):
            return True
        return not self.calls.callers(routine) or self.calls.escapes(routine)

    def may_be_on(self, statement: ast.stmt) -> bool:
        return any(self.before[statement]) and not self.runs.is_off(statement)

    def is_off(self, statement: ast.stmt) -> bool:
        return self.before[statement] == _NONE

    def join(self, left: Latest, right: Latest) -> Latest:
        return left | right

    def assume(self, test: ast.expr, holds: bool, state: Latest) -> Latest | None:
        answer = self.runs.conditions.truth(test, self.facts, self.runs.answers)
        return None if answer == (not holds) else state

    def evaluate(self, statement: ast.stmt, state: Latest) -> Latest | None:
        self.before[statement] |= state
        for call in calls(statement):
            if call in self._setups:
                state = frozenset({self._setups[call]})
            elif (after := self._enter(call, state)) is not None:
                is_plain = getattr(statement, "value", None) is call
                state = after if is_plain else after | state
        return state

    def _enter(self, call: ast.Call, state: Latest) -> Latest | None:
        targets = self.calls.targets(call)
        return self.merge(
            *(
                self._call(f, state) if f in self.routines and not self._is_off(call, f) else state
                for f in targets
            )
        )

    def _is_off(self, call: ast.Call, function: Function) -> bool:
        """Like ``fit(model, fp16=False)``, if the setup inside is under ``if fp16``."""
        program = self.program
        own = [setup for setup in self._setups if program.routine(setup) is function]
        tests = (c for setup in own[:1] for g in guards(program, setup) for c in conjuncts(*g))
        return len(own) == 1 and any(
            is_constant(binding.passed(program, flag, call), False)
            for test, holds in tests
            for flag in program.definitions(test)
            if isinstance(flag, ast.arg)
            if holds and flag in function.args.args and len(program.definitions(test)) == 1
        )

    def _call(self, routine: Routine, state: Latest) -> Latest | None:
        if (routine, state) not in self._results:
            self._results[routine, state] = state  # What a recursive call sees.
            self._results[routine, state] = self.body(routine.body, state)
        return self._results[routine, state]
