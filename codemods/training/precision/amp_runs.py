"""What is known about a condition in a run in which mixed precision is on."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import chain

from codemods.program.calls import Calls
from codemods.program.conditions import (
    Condition,
    Conditions,
    Facts,
    conjuncts,
    guards,
)
from codemods.program.module import Module
from codemods.program.program import Program
from codemods.program.scopes import Function
from codemods.program.syntax import position
from codemods.training.precision.setups import Setup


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
        self._shared = self.common(list(self.facts))
        #: A script that nothing else calls into, or a function that sets up, goes by its own setup.
        self._own: dict[Module | ast.AST, Facts] = {}
        for function in (r for r in map(program.routine, self.facts) if isinstance(r, Function)):
            own = [call for call in self.facts if program.routine(call) is function]
            self._own[function] = self.common(own)
        files = {call: set(map(program.module, self.calls.above([call]))) for call in self.facts}
        for module in map(program.module, self.facts):
            own = [call for call in self.facts if module in files[call]]
            if all(files[call] == {module} for call in own):
                self._own[module] = self.common(own)

    def _truth(self, test: ast.expr) -> bool | None:
        facts = self._own.get(self.program.module(test), self._shared)
        facts = self._own.get(self.program.routine(test), facts)
        return self.conditions.truth(test, facts, self.answers)

    def _is_off(self, node: ast.AST) -> bool:
        """Whether a node only runs without mixed precision."""
        return any(self.truth(test) == (not holds) for test, holds in guards(self.program, node))

    def common(self, calls: Sequence[ast.Call]) -> Facts:
        """What holds wherever one of these setups runs."""
        return dict(set.intersection(*(set(self.facts[call].items()) for call in calls)))

    def _facts_at(self, setup: Setup) -> Facts:
        enabled = [(setup.enabled, True)] if setup.enabled else []
        return self.conditions.facts([*enabled, *chain(*self.guards_of(setup))])

    def guards_of(self, setup: Setup) -> Iterator[list[Condition]]:
        """The steady tests that lead to it: in its function, and up through each only caller."""
        node: ast.AST | None = setup.call
        seen = []
        while node and node not in seen:
            seen.append(node)
            simple = (c for guard in guards(self.program, node) for c in conjuncts(*guard))
            yield [(test, holds) for test, holds in simple if self.is_steady(test, node)]
            routine = self.program.routine(node)
            is_seen = not isinstance(routine, ast.Module) and not self.calls.escapes(routine)
            callers = self.calls.callers(routine) if is_seen else []
            node = callers[0] if len(callers) == 1 else None

    def is_steady(self, test: ast.expr, call: ast.AST) -> bool:
        """Whether nothing assigns to a part of the test once ``call`` has run."""
        return not any(self._is_late(store, call) for store in self.conditions.stores(test))

    def _is_late(self, store: ast.AST, call: ast.AST) -> bool:
        program, routine = self.program, self.program.routine(store)
        if isinstance(store, ast.arg | ast.alias):
            return False
        if routine is program.routine(call):
            return bool(program.loops(store)) or position(store) > position(call)
        if program.loops(store) or isinstance(program.parent(store), ast.AugAssign):
            return True
        setting_up = self.calls.above([call])
        if routine in setting_up or getattr(routine, "name", "") == "__init__":
            return False
        callers = (f for f in self.calls.above([store]) if isinstance(f, Function))
        return any(
            program.loops(site)
            for f in callers
            if f not in setting_up
            for site in self.calls.callers(f)
        )
