"""Give the scaler the lifetime of its setup and a way to every place that needs it.

It is a variable beside the setup, an attribute where a class keeps the optimizer, or a variable of
the caller where the setup sits in a builder. Other functions get a parameter.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from codemods.edits import Append, Edit
from codemods.migration.native.enabled import Term, restated, terms_of_test
from codemods.migration.obstacle import NotPlain
from codemods.program.binding import partial_behind
from codemods.program.conditions import branches
from codemods.program.program import Program, Routine
from codemods.program.scopes import Function
from codemods.program.syntax import is_pure, is_store, last_name, parts
from codemods.training.precision.amp_runs import AmpRuns
from codemods.training.precision.setups import Setup


@dataclass(frozen=True)
class Start:
    """A statement that runs a setup, directly or through a builder."""

    statement: ast.stmt
    terms: tuple[Term, ...]
    is_direct: bool = True


@dataclass(frozen=True)
class Variable:
    name: str
    #: The setups that give it a value, each with what the value depends on.
    terms: Mapping[Setup, tuple[Term, ...]]
    #: It stays in a routine that leads to one of these, the backward passes.
    anchors: Sequence[ast.AST]
    #: Whether a statement is seen to run, and never after a setup.
    is_off: Callable[[ast.stmt], bool]


class Wiring:
    def __init__(self, variable: Variable, needs: Sequence[ast.AST], runs: AmpRuns) -> None:
        self.name, self.runs = variable.name, runs
        self.calls, self.program = runs.calls, runs.program
        self.edits: list[Edit] = []
        #: The routines that make the variable. Those in ``on_self`` make it an attribute.
        self.homes: dict[Routine, list[Start]] = defaultdict(list)
        self.on_self: set[Routine] = set()
        #: For each home, the nodes in it that lead to a use of the variable.
        self.users: dict[Routine, list[ast.AST]] = defaultdict(list)
        #: The classes whose methods use the attribute.
        self.classes: list[ast.ClassDef] = []
        #: Whether a closure keeps the value that it was given.
        self.is_captured = False
        #: The calls that no setup comes before, and that pass a disabled scaler.
        self.without: list[ast.Call] = []
        self._is_off = variable.is_off
        self._given: set[Routine] = set()
        self._needs, self._anchors = needs, variable.anchors
        self._training = self.above(variable.anchors)
        for setup, terms in variable.terms.items():
            self._settle(Start(self.program.statement(setup.call), terms), [])
        #: The code that means the variable at each place that needs it.
        self.at = {node: self._reach(node) for node in needs}

    def above(self, nodes: Iterable[ast.AST]) -> list[Routine]:
        """The routines that hold, enclose or call their way to any of the nodes."""
        found: list[Routine] = []
        pending = list(nodes)
        while new := [routine for routine in self.calls.above(pending) if routine not in found]:
            found += new
            pending = [
                r for r in new if isinstance(r, Function) and self.program.module(r).function(r)
            ]
        return found

    def _settle(self, start: Start, through: list[Routine]) -> None:
        routine = self.program.routine(start.statement)
        if self._keeps_on_self(routine):
            self.on_self.add(routine)
        elif (
            isinstance(routine, Function) and routine not in through and self._is_too_deep(routine)
        ):
            for call in self.calls.callers(routine):
                self._settle(self._lift(start, routine, call), [*through, routine])
            return
        if self.runs.is_added:  # It is always on, so the arms of an `if` share one scaler.
            arms = [outer for outer, _ in branches(self.program, start.statement)]
            start = self._around(start, arms)
        if start not in self.homes[routine]:
            self.homes[routine].append(start)

    def _is_too_deep(self, function: Function) -> bool:
        return function not in self._training or bool(self._callers_with(self._anchors, function))

    def _callers_with(self, nodes: Sequence[ast.AST], function: Function) -> list[ast.Call]:
        """The calls of a function whose callers also come to one of the nodes without it."""
        outer = set(self.above(node for node in nodes if function not in self.above([node])))
        return [c for c in self.calls.callers(function) if not outer.isdisjoint(self.above([c]))]

    def _around(self, start: Start, arms: Sequence[ast.AST]) -> Start:
        apart = (s for s in arms if not any(self.program.contains(s, n) for n in self._needs))
        outer = [start.statement, *(s for s in apart if isinstance(s, ast.If))][-1]
        return Start(outer, (), start.is_direct)

    def _keeps_on_self(self, routine: Routine) -> bool:
        program = self.program
        cls = program.class_of(routine)
        others = (m for node in self._needs for m in self._outward(node) if m is not routine)
        kin = program.family(cls) if cls else []
        return any(program.class_of(method) in kin for method in others)

    def _lift(self, start: Start, function: Function, call: ast.Call) -> Start:
        if self.runs.is_added:
            return Start(self.program.statement(call), (), is_direct=False)
        around = list(branches(self.program, start.statement))[::-1]
        returns = [n for n in ast.walk(function) if isinstance(n, ast.Return)]
        is_plain = all(is_pure(branch.test) for branch, _ in around) and not any(
            node.lineno < start.statement.lineno for node in returns
        )
        is_sure = not self.calls.is_guess(call) and not any(
            isinstance(branch, ast.IfExp) for branch, _ in branches(self.program, call)
        )
        answers, statement = self.runs.answers, self.program.statement(call)
        terms = [
            t for b, holds in around for t in terms_of_test(b.test, holds, self.calls, answers)
        ]
        terms += start.terms
        stored = {n.attr for n in parts(function) if isinstance(n, ast.Attribute) and is_store(n)}
        is_steady = stored.isdisjoint(last_name(n) for term in terms for n in parts(term.node))
        lifted = [restated(term, statement, self.runs) for term in terms]
        if not (is_plain and is_sure and is_steady and all(lifted)):
            reason = f"the caller of `{function.name}` cannot tell whether mixed precision is on"
            raise NotPlain(start.statement, reason)
        return Start(statement, tuple(filter(None, lifted)), is_direct=False)

    def _outward(self, node: ast.AST) -> Iterator[Routine]:
        while not isinstance(node, ast.Module):
            node = self.program.routine(node)
            yield node

    def _reach(self, node: ast.AST) -> str:
        """The code that means the variable at a node."""
        inner = node
        for routine in self._outward(node):
            if routine in self._given:
                self.is_captured |= inner is not node
                return self.name
            if routine in self.homes and routine not in self.on_self:
                self.users[routine].append(inner)
                return self.name
            if isinstance(routine, Function) and self._has_attribute(routine):
                self.users[routine].append(inner)
                return f"{routine.args.args[0].arg}.{self.name}"
            inner = routine
        for routine in self._outward(node):
            if isinstance(routine, Function) and self._give(routine):
                return self._reach(node)
        raise NotPlain(node, "a scaler cannot be passed along every way that leads here")

    def _has_attribute(self, method: Function) -> bool:
        program = self.program
        cls = program.class_of(method)
        if cls is None:
            return False
        if any(program.class_of(home) in program.family(cls) for home in self.on_self):
            self.classes.append(cls)
            return True
        return False

    def _can_give(self, function: Function) -> bool:
        callers = self.calls.callers(function)
        is_seen = bool(callers) and not self.calls.escapes(function)
        return (
            is_seen
            and isinstance(function, ast.FunctionDef)
            and not any(map(self.calls.is_guess, callers))
        )

    def _give(self, function: Function) -> bool:
        if function in self._given:
            return True
        if not (self._can_give(function) and isinstance(function, ast.FunctionDef)):
            return False
        self._given.add(function)
        spec = function.args
        self.edits.append(Append(function, f"*, {self.name}" if spec.defaults else self.name))
        count = len([*spec.posonlyargs, *spec.args]) - bool(self.program.class_of(function))
        for call in self.calls.callers(function):
            is_apart = not self.on_self and self.homes.keys().isdisjoint(self.above([call]))
            if is_apart and self._is_off(self.program.statement(call)):
                self.without.append(call)
                continue
            value, targets = self._reach(call), self.calls.targets(call)
            if not all(map(self._give, targets)):
                raise NotPlain(
                    call, "the scaler cannot be passed to every function that this may call"
                )
            is_last = not (spec.vararg or spec.kwonlyargs or spec.defaults or call.keywords)
            is_next = (
                is_last and len(self.calls.bind(call, function)) == count and len(targets) == 1
            )
            is_positional = is_next and not partial_behind(self.program, call)
            self.edits.append(Append(call, value if is_positional else f"{self.name}={value}"))
        return True


def check_takes_attributes(program: Program, cls: ast.ClassDef) -> None:
    for slots in program.module(cls).index.opened[cls].bindings.get("__slots__", ()):
        raise NotPlain(slots, "`__slots__` leaves no room for the scaler")
