"""The ``enabled=`` of a plain block: true in just the runs in which a setup has come before it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import chain

from codemods.edits import Append
from codemods.migration.native.enabled import (
    Term,
    render,
    restated,
    terms_of_setup,
    terms_of_test,
)
from codemods.migration.native.regions import Region
from codemods.migration.native.scaler import Scaler
from codemods.migration.native.spelling import Spelling
from codemods.migration.obstacle import NotPlain
from codemods.program.conditions import Condition, Facts
from codemods.program.syntax import last_name, parts
from codemods.training.precision.activity import Activity
from codemods.training.precision.analysis import Training
from codemods.training.precision.half_values import HalfValues
from codemods.training.precision.setups import Setup

ALWAYS, NEVER = "True", "False"
#: A longer condition reads worse than a parameter.
_MAX_LENGTH = 80


@dataclass(frozen=True)
class Asked:
    """The scaler tells. Its name at ``node`` is known once all that need it are."""

    node: ast.stmt


class Switches:
    def __init__(self, training: Training, scaler: Scaler, spelling: Spelling) -> None:
        self.training, self.scaler, self.spelling = training, scaler, spelling
        self.program, self.calls, self.runs = training.program, training.calls, training.runs
        self.casts = training.casts
        self._activity = cache(lambda facts: Activity(self.runs, self.casts.hosts, dict(facts)))
        #: The functions that gain a parameter, with its name.
        self._parameters: dict[ast.FunctionDef, str] = {}
        self._arguments: list[tuple[ast.Call, str, str | Asked]] = []
        self._in_float32: list[ast.stmt] = []

    def at(self, statement: ast.stmt) -> str | Asked:
        """Raises NotPlain if nothing there can tell."""
        latest = self.casts.activity.before[statement]
        setups = [setup for setup in self.training.setups if setup in latest]
        terms = [render([*terms_of_setup(setup, self.calls)], "'") for setup in setups]
        if setups and None not in latest and not any(terms):
            return ALWAYS
        if set(terms) == {NEVER} or not (setups or statement in self.casts.span):
            return NEVER
        is_training = statement in self.casts.span or self.casts.is_in_iteration(statement)
        can_ask = self.training.backwards and (is_training or all(s.optimizers for s in setups))
        if can_ask and self.scaler.offer(statement, is_needed=statement in self.casts.span):
            return ALWAYS if self.scaler.is_always_on() else Asked(statement)
        if code := self._restated(statement, setups):
            return code
        if can_ask and self.scaler.offer(statement, may_move=True):
            return Asked(statement)
        return self._parameter(statement)

    def of_block(self, region: Region) -> str | Asked:
        """Prediction that no training script leads to may stay in float32, which is safe."""
        calls, casts, parameters = self.calls, self.casts, dict(self._parameters)
        try:
            return self.at(region.first)
        except NotPlain:
            training = calls.above(backward.call for backward in self.training.backwards)
            is_apart = training and set(training).isdisjoint(calls.above([region.first]))
            runs_model = any(calls.find(node, casts.ops.runs_module) for node in region.nodes)
            nodes = {*region.nodes, *calls.nodes_below(region.nodes)}
            needs_it = any(use in nodes for _, use in HalfValues(casts.ops, casts.by_hand).uses())
            if needs_it or not (is_apart and runs_model):
                raise
        self._parameters = parameters
        self._arguments = [a for a in self._arguments if calls.targets(a[0])[0] in parameters]
        self._in_float32.append(region.first)
        return NEVER

    def write(self, ask: Callable[[Asked], str]) -> None:
        patch = self.spelling.patch
        for statement in self._in_float32:
            patch.note(
                statement,
                "this now runs in float32, because nothing here tells whether mixed precision is "
                "set up; put it under torch.autocast if it needs the memory",
            )
        for function, name in self._parameters.items():
            patch.add(Append(function, f"{name}=False"))
        for call, name, value in self._arguments:
            patch.add(Append(call, f"{name}={ask(value) if isinstance(value, Asked) else value}"))
            patch.explain(call, f"tells `{last_name(call)}` whether autocast is on")

    def _parameter(self, statement: ast.stmt) -> str:
        function = self.program.routine(statement)
        calls, setting_up = self.calls, self.calls.above(s.call for s in self.training.setups)
        if (
            not isinstance(function, ast.FunctionDef)
            or function in setting_up
            or calls.escapes(function)
            or not (callers := calls.callers(function))
            or any(calls.is_guess(call) or calls.targets(call) != [function] for call in callers)
        ):
            raise NotPlain(statement, "nothing here can tell whether mixed precision is set up")
        if function not in self._parameters:
            name = self.spelling.patch.fresh_name(["use_amp", "use_autocast"], statement)
            self._parameters[function] = name
            values = ((call, self.at(self.program.statement(call))) for call in callers)
            self._arguments += [(call, name, value) for call, value in values if value != NEVER]
        return self._parameters[function]

    # The conditions around the setup, in the words of another place

    def _restated(self, statement: ast.stmt, setups: list[Setup]) -> str | None:
        shared = self.runs.common([setup.call for setup in setups]) if setups else {}
        found = {self._condition(statement, setup, shared) for setup in setups}
        return found.pop() if len(found) == 1 else None

    def _condition(self, statement: ast.stmt, setup: Setup, shared: Facts) -> str | None:
        """As few of the conditions that the setups share as show that one has run."""
        own = list(terms_of_setup(setup, self.calls))
        tests = filter(None, (setup.enabled, setup.level))
        terms = [restated(term, statement, self.runs) for term in own]
        if not (all(terms) and all(self.runs.is_steady(test, setup.call) for test in tests)):
            return None
        known: dict[Condition, list[Term | None]] = {}
        for test, holds in reversed([*chain(*self.runs.guards_of(setup))]):
            wanted = terms_of_test(test, holds, self.calls, self.runs.answers)
            words = [restated(term, statement, self.runs) for term in wanted]
            is_shared = self.runs.conditions.truth(test, shared) == holds
            if is_shared and all(words) and "__name__" not in map(last_name, parts(test)):
                known[test, holds] = words
        if not self._has_run(statement, known):
            return None
        for condition in list(known):
            if self._has_run(statement, known.keys() - {condition}):
                del known[condition]
        terms[:0] = chain(*known.values())
        code = render([*filter(None, terms)], self.spelling.quote(statement)) or ALWAYS
        return code if len(code) <= _MAX_LENGTH else None

    def _has_run(self, statement: ast.stmt, conditions: Iterable[Condition]) -> bool:
        """Whether a setup comes before a statement in every run that meets the conditions."""
        facts = frozenset(self.runs.conditions.facts(conditions).items())
        latest = self._activity(facts).before[statement]
        return bool(latest) and None not in latest
