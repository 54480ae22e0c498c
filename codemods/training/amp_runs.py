"""What is known about a condition in a run in which mixed precision is on."""

from __future__ import annotations

import ast
from collections.abc import Mapping, Sequence
from functools import cache

from codemods.program.calls import Calls
from codemods.program.conditions import Conditions, Facts, conjuncts, guards
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.syntax import position
from codemods.training.loop import Setup


class AmpRuns:
    """In any other run the scaler is disabled, and the native calls pass straight through.

    ``answers`` are the tests of whether apex is installed, which no longer depend on the run.
    """

    def __init__(
        self, program: Program, setups: Sequence[Setup], answers: Mapping[ast.expr, bool]
    ) -> None:
        self.program, self.setups, self.answers = program, setups, answers
        self.calls, self.conditions = program.cached(Calls), program.cached(Conditions)
        self.truth, self.is_off = cache(self._truth), cache(self._is_off)
        self.is_added = any(setup.is_added for setup in setups)
        self.facts = {setup.call: self._facts_at(setup) for setup in setups}
        self._shared = self._common(list(self.facts))
        #: A script that nothing else calls into knows which setup has run: its own.
        self._own: dict[Module, Facts] = {}
        files = {call: set(map(program.module, self.calls.above([call]))) for call in self.facts}
        for module in map(program.module, self.facts):
            own = [call for call in self.facts if module in files[call]]
            if all(files[call] == {module} for call in own):
                self._own[module] = self._common(own)

    def _truth(self, test: ast.expr) -> bool | None:
        facts = self._own.get(self.program.module(test), self._shared)
        return self.conditions.truth(test, facts, self.answers)

    def _is_off(self, node: ast.AST) -> bool:
        """Whether a node only runs without mixed precision."""
        return any(self.truth(test) == (not holds) for test, holds in guards(self.program, node))

    def _common(self, calls: Sequence[ast.Call]) -> Facts:
        return dict(set.intersection(*(set(self.facts[call].items()) for call in calls)))

    def _facts_at(self, setup: Setup) -> Facts:
        tests = [(setup.enabled, True)] if setup.enabled else []
        node: ast.AST | None = setup.call
        seen = []
        while node and node not in seen:  # Up through each function that has only one caller.
            seen.append(node)
            simple = (c for guard in guards(self.program, node) for c in conjuncts(*guard))
            tests += [(test, holds) for test, holds in simple if self._is_steady(test, node)]
            routine = self.program.routine(node)
            is_seen = not isinstance(routine, ast.Module) and not self.calls.escapes(routine)
            callers = self.calls.callers(routine) if is_seen else []
            node = callers[0] if len(callers) == 1 else None
        return self.conditions.facts(tests)

    def _is_steady(self, test: ast.expr, call: ast.AST) -> bool:
        """Whether nothing assigns to a part of the test once training is under way."""
        program = self.program
        return not any(
            program.loops(store)
            or (
                program.routine(store) is program.routine(call) and position(store) > position(call)
            )
            for store in self.conditions.stores(test)
        )
