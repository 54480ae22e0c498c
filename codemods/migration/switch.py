"""What is known about a condition in a run that has called ``initialize``."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from codemods.program import binding
from codemods.program.calls import Calls
from codemods.program.module import Module
from codemods.program.program import Program, Routine
from codemods.program.scopes import Function
from codemods.program.syntax import Loop, is_pure, parts, position

_SETTINGS = re.compile(r"(?i)args|conf|cfg|opts?\Z|options|params|flags|hps")
# Each one doubles the number of walks over the program.
_MAX_SETTINGS = 4

#: A test, and whether it holds.
Condition: TypeAlias = tuple[ast.expr, bool]


def conditions(program: Program, node: ast.AST) -> Iterator[tuple[ast.If | ast.IfExp, bool]]:
    """The ``if``s around a node, innermost first, each with whether the node is in its body."""
    for parent in program.ancestors(node):
        if isinstance(parent, ast.If | ast.IfExp) and node is not parent.test:
            body = parent.body if isinstance(parent, ast.If) else [parent.body]
            yield parent, node in body
        node = parent


class Switch:
    """In any other run the scaler is disabled, and the native calls pass straight through."""

    def __init__(
        self, calls: Calls, setups: Sequence[ast.Call], answers: Mapping[ast.expr, bool]
    ) -> None:
        self.calls, self.program, self.answers = calls, calls.program, answers
        self.setups = setups
        self._keys: dict[ast.AST, str] = {}
        facts = {call: set(self._facts_at(call)) for call in setups}
        self._shared = dict(set.intersection(*facts.values()))
        #: A script that nothing else calls into knows which ``initialize`` has run: its own.
        self._own: dict[Module, dict[str, bool]] = {}
        for module in map(self.program.module, setups):
            own = [
                call for call in setups if module in map(self.program.module, calls.above([call]))
            ]
            if all(self.program.module(routine) is module for routine in calls.above(own)):
                self._own[module] = dict(set.intersection(*(facts[call] for call in own)))

    def _facts_at(self, call: ast.Call) -> Iterator[tuple[str, bool]]:
        pending = [(branch.test, holds) for branch, holds in conditions(self.program, call)]
        while pending:
            test, holds = _positive(*pending.pop())
            if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == holds:
                pending += [(value, holds) for value in test.values]
            elif self._is_steady(test, call):
                yield self._key(test), holds == (not _is_negative(test))

    def _is_steady(self, test: ast.expr, call: ast.Call) -> bool:
        """Whether nothing assigns to a part of the test once training is under way."""
        program = self.program
        stores: list[ast.AST] = []
        for node in ast.walk(test):
            if isinstance(node, ast.Name):
                stores += program.definitions(node)
            elif isinstance(node, ast.Attribute) and not program.qualified(node):
                stores += [a for a in program.attributes(node.attr) if isinstance(a.ctx, ast.Store)]
        return is_pure(test) and not any(
            position(store) > position(call)
            if program.routine(store) is program.routine(call)
            else any(isinstance(outer, Loop) for outer in program.ancestors(store))
            for store in stores
        )

    def scenarios(
        self, tests: Sequence[ast.expr], of_call: Routine | None = None
    ) -> Iterator[dict[str, bool]]:
        """Every way in which the tests that are fixed for a run, or for one call, can come out.

        A path that took one arm of such a test and then the other does not exist.
        """
        plain = (_positive(test, True)[0] for test in tests if self.truth(test) is None)
        is_fixed = self._reads_only_parameters if of_call else self._is_setting
        keys = dict.fromkeys(map(self._key, filter(is_fixed, plain)))
        chosen = list(keys)[:_MAX_SETTINGS]
        for values in itertools.product((True, False), repeat=len(chosen)):
            yield dict(zip(chosen, values, strict=True))

    def _reads_only_parameters(self, test: ast.expr) -> bool:
        """Like ``phase == "train"``, where the function never assigns to ``phase``."""
        routine = self.program.routine(test)
        for node in parts(test):
            if isinstance(node, ast.Name):
                bindings = self.program.definitions(node)
                is_own = (
                    isinstance(b, ast.arg) and self.program.routine(b) is routine for b in bindings
                )
                if not (bindings and all(is_own)):
                    return False
            elif not isinstance(node, ast.Compare | ast.Constant):
                return False
        return True

    def _is_setting(self, test: ast.expr) -> bool:
        """Whether it reads only options that are made once, like ``args.accumulation > 1``."""
        program = self.program
        for node in parts(test):
            if isinstance(node, ast.Call | ast.Subscript) or program.instance_of(node):
                return False
            if isinstance(node, ast.Name) and not program.qualified(node):
                made = self.calls.sources(node)
                is_once = not any(isinstance(n, Loop) for m in made for n in program.ancestors(m))
                owner = program.parent(node)
                if not (is_once and _SETTINGS.search(node.id) and isinstance(owner, ast.Attribute)):
                    return False
        return all(self._is_steady(test, call) for call in self.setups)

    def truth(self, test: ast.expr, assumed: Mapping[str, bool] | None = None) -> bool | None:
        if test in self.answers:
            return self.answers[test]
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            inner = self.truth(test.operand, assumed)
            return None if inner is None else not inner
        if isinstance(test, ast.BoolOp):
            values = {self.truth(value, assumed) for value in test.values}
            decisive = isinstance(test.op, ast.Or)
            if decisive in values or None not in values:
                return decisive if decisive in values else not decisive
        facts = self._own.get(self.program.module(test), self._shared)
        if not (facts or assumed) or not is_pure(test):
            return None
        key = self._key(test)
        known = facts.get(key, (assumed or {}).get(key))
        if known is None and " == '" in key:  # A value cannot equal two different strings.
            subject = key.partition(" == '")[0] + " == '"
            if any(holds and fact.startswith(subject) for fact, holds in facts.items()):
                known = False
        return None if known is None else known != _is_negative(test)

    def is_off(self, node: ast.AST) -> bool:
        """Whether a node only runs without amp."""
        branches = conditions(self.program, node)
        return any(self.truth(branch.test) == (not holds) for branch, holds in branches)

    def _key(self, node: ast.AST) -> str:
        """Equal for two expressions, in any function, that are sure to have the same value."""
        if node not in self._keys:
            self._keys[node] = str(id(node))  # Stands while a recursive function is looked into.
            self._keys[node] = self._make_key(node)
        return self._keys[node]

    def _make_key(self, node: ast.AST) -> str:
        program = self.program
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            return " == ".join(map(self._key, [node.left, *node.comparators]))
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.Attribute):
            return f"{self._key(node.value)}.{node.attr}"
        if not isinstance(node, ast.Name):
            return f"{type(node).__name__}({','.join(map(self._key, ast.iter_child_nodes(node)))})"
        if cls := program.instance_of(node):
            return str(id(program.lineage(cls)[-1]))
        bindings = program.definitions(node)
        if len(bindings) == 1 and isinstance(parameter := bindings[0], ast.arg):
            function = program.module(parameter).scope(parameter).node
            if isinstance(function, Function) and not self.calls.escapes(function):
                values = (
                    binding.passed(self.calls.program, parameter, c)
                    for c in self.calls.callers(function)
                )
                keys = {self._key(value) if value else "" for value in values}
                if len(keys) == 1 and "" not in keys:
                    return keys.pop()
        return str(id(bindings[0])) if bindings else program.qualified(node) or node.id


def _positive(test: ast.expr, holds: bool) -> Condition:
    while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, holds = test.operand, not holds
    return test, holds


def _is_negative(test: ast.expr) -> bool:
    return isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.NotEq)
