"""Walk the program as it would run, knowing only what state one unit's gradients are in.

apex unscales after every backward pass and lets anything happen between that and the step.
GradScaler allows one order: backward passes, at most one ``unscale_``, the step. This walk shows
that every path keeps to it, and where gradients are still scaled.
"""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from enum import Enum, auto
from functools import cache
from typing import TypeAlias

from codemods.migration.switch import Switch, conditions
from codemods.migration.training import Unit
from codemods.migration.windows import follows_every_step
from codemods.program.calls import Calls
from codemods.program.program import Routine
from codemods.program.scopes import Comprehension, Function, Try
from codemods.program.syntax import (
    Loop,
    blocks,
    calls_under,
    expressions,
    flatten,
    is_constant,
    is_store,
    last_name,
    position,
    receiver,
)
from codemods.program.syntax import calls as calls_in
from codemods.training.obstacle import Obstacle


class Grads(Enum):
    NONE = auto()
    #: Scaled, by a backward pass of this very iteration.
    FRESH = auto()
    #: Scaled, and carried over from an earlier iteration.
    SCALED = auto()
    UNSCALED = auto()
    #: Used by a step and not cleared since.
    STEPPED = auto()
    #: Cleared before any step used them.
    DISCARDED = auto()
    #: From a backward pass that amp never saw.
    PLAIN = auto()
    #: Scaled gradients on top of plain ones, or the other way round.
    MIXED = auto()
    #: Scaled gradients on top of those that the last step used.
    STALE = auto()


States: TypeAlias = frozenset[Grads]
SCALED: States = frozenset({Grads.FRESH, Grads.SCALED})
_NOTHING: States = frozenset()
_CLEAN: States = frozenset({Grads.NONE})
#: Every name that `Timeline._clears` accepts. Callees are searched for these alone.
_CLEARING = ("zero_grad", "zero_", "grad")
_WITH_SCALED = {
    Grads.PLAIN: Grads.MIXED,
    Grads.MIXED: Grads.MIXED,
    Grads.STEPPED: Grads.STALE,
    Grads.STALE: Grads.STALE,
}


class Timeline:
    """Raises Obstacle if some path breaks the order, given an ``unscale_`` before ``unscales``."""

    def __init__(
        self,
        unit: Unit,
        units: Collection[Unit],
        calls: Calls,
        switch: Switch,
        unscales: Collection[ast.stmt] = (),
    ) -> None:
        self.unit, self.calls, self.program, self.switch = unit, calls, calls.program, switch
        self.unscales = unscales
        self.foreign = {node for other in units for node in other.holders} - unit.holders
        self.is_alone = len(units) == 1
        self.backwards = {call for backward in unit.backwards for call in backward.calls}
        self.known = {call for other in units for b in other.backwards for call in b.calls}
        self.setups = {setup.call for setup in unit.setups}
        #: The states in which each statement is reached, in the order first reached.
        self.before: dict[ast.stmt, States] = defaultdict(frozenset)
        #: The backward passes that may follow one whose gradients were thrown away.
        self.after_discarding: set[ast.Call] = set()
        self._stack: list[Routine] = []
        self._exits: dict[type[ast.stmt], States] = defaultdict(frozenset)
        self._results: dict[tuple[Routine, States, frozenset[object]], States] = {}
        self._assumed: Mapping[str, bool] = {}
        self.routines = calls.above([*self.setups, *unit.steps, *(b.call for b in unit.backwards)])
        self._stepping = calls.above(unit.steps)
        self._training_in = cache(self._list_training)
        self._branches = cache(self._list_branches)
        for assumed in switch.scenarios([t for r in self.routines for t in self._branches(r)]):
            self._assumed = assumed
            self._run()

    def enters(self, call: ast.Call) -> bool:
        """Whether a call is a backward pass, or leads to one, a step or ``initialize``."""
        return call in self.known or any(f in self.routines for f in self.calls.targets(call))

    def is_over(self, statement: ast.stmt, seen: Collection[Routine] = ()) -> bool:
        """Whether no step can follow, so that what is left in the gradients does not matter."""
        program = self.program
        routine = program.routine(statement)
        loops = [outer for outer in program.ancestors(statement) if isinstance(outer, Loop)]
        start = position([statement, *loops][-1])
        later = (s for s in self._training_in(routine) if position(s) >= start)
        if routine in seen or any(loops or not seen or s is not statement for s in later):
            return False
        if not isinstance(routine, Function):
            return True
        callers = [program.statement(call) for call in self.calls.callers(routine)]
        is_seen = bool(callers) and not self.calls.escapes(routine)
        return is_seen and all(self.is_over(caller, [*seen, routine]) for caller in callers)

    def _list_training(self, routine: Routine) -> list[ast.stmt]:
        return [
            statement
            for statement in flatten(routine.body)
            if any(call in self.unit.steps or self.enters(call) for call in calls_in(statement))
        ]

    def _list_branches(self, routine: Routine) -> list[ast.expr]:
        """The tests that decide whether a backward pass, a step or a clearing happens."""
        events = calls_under(routine.body)
        ours = (c for c in events if c in self.backwards or c in self.unit.steps or self._clears(c))
        return [branch.test for call in ours for branch, _ in conditions(self.program, call)]

    def scaled_steps(self) -> list[ast.Call]:
        """The steps that follow a scaled backward pass. The others stay as they are."""
        found = []
        for step in self.unit.steps:
            states = self.before.get(self.program.statement(step), _NOTHING)
            beside_setup = self.program.routine(step) in map(self.program.routine, self.setups)
            if states and states <= {*SCALED, Grads.UNSCALED}:
                found.append(step)
            elif Grads.STALE in states:
                raise Obstacle(
                    step,
                    "the gradients of the last step may not have been cleared before this one",
                    "call `zero_grad()` after every step",
                )
            elif Grads.MIXED in states:
                raise Obstacle(
                    step,
                    "a plain `backward()` adds unscaled gradients before this step",
                    "put that loss through `scale_loss` too",
                )
            elif states - {Grads.PLAIN} and not (beside_setup and states == _CLEAN):
                raise Obstacle(
                    step,
                    "this step may run with no backward pass before it, which GradScaler refuses",
                    "step under the same condition as the backward pass",
                )
        if not found:
            raise Obstacle(self.unit.steps[0], "no path leads from `scale_loss` to this step")
        return found

    def _run(self) -> None:
        callbacks = []
        for routine in self.routines:
            if isinstance(routine, ast.Module):
                self._call(routine, _CLEAN)
            elif not self.calls.callers(routine) or self.calls.escapes(routine):
                callbacks.append(routine)
        # Code that we cannot see may call these any number of times, in any order.
        states, previous = _CLEAN, _NOTHING
        while states != previous:
            previous = states
            states = states.union(*(_aged(self._call(routine, states)) for routine in callbacks))

    def _call(self, routine: Routine, states: States) -> States:
        if routine in self._stack:
            return states
        key = routine, states, frozenset[object](self._assumed.items())
        if key not in self._results:
            outer, self._exits = self._exits, defaultdict(frozenset)
            self._stack.append(routine)
            settings, after = self._assumed, _NOTHING
            for assumed in self.switch.scenarios(self._branches(routine), of_call=routine):
                self._assumed = {**assumed, **settings}
                after |= self._block(routine.body, states)
            self._assumed = settings
            after |= self._exits[ast.Return]
            self._results[key] = _aged(after) if routine in self._stepping else after
            self._stack.pop()
            self._exits = outer
        return self._results[key]

    def _block(self, block: Iterable[ast.stmt], states: States) -> States:
        for statement in block:
            if states:
                states = self._statement(statement, states)
        return states

    def _statement(self, statement: ast.stmt, states: States) -> States:
        if statement in self.unscales:
            if not states <= SCALED:
                raise Obstacle(statement, "`unscale_` would not always follow a backward pass")
            states = frozenset({Grads.UNSCALED})
        self.before[statement] |= states
        states = self._evaluate(statement, states)
        if isinstance(statement, ast.Return | ast.Break | ast.Continue | ast.Raise):
            self._exits[type(statement)] |= states
            return _NOTHING
        if isinstance(statement, ast.If):
            truth = self.switch.truth(statement.test, self._assumed)
            body = self._block(statement.body, _NOTHING if truth is False else states)
            if follows_every_step(statement, self.unit.steps, self.program):
                states -= {Grads.STEPPED}
            return body | self._block(statement.orelse, _NOTHING if truth else states)
        if isinstance(statement, Loop) and statement not in self.unit.rounds.values():
            return self._loop(statement, states)
        if isinstance(statement, Try):
            return self._try(statement, states)
        if isinstance(statement, ast.Match):
            return states.union(*(self._block(block, states) for block in blocks(statement)))
        return self._block((s for block in blocks(statement) for s in block), states)

    def _try(self, statement: Try, states: States) -> States:
        after = self._block(statement.body, states)
        failed, handled = states | after, _NOTHING
        for handler in statement.handlers:
            handled |= self._block(handler.body, failed)
            if not isinstance(statement, ast.Try):  # One `except*` clause may run after another.
                failed |= handled
        return self._block(statement.finalbody, self._block(statement.orelse, after) | handled)

    def _loop(self, loop: Loop, states: States) -> States:
        """A loop is taken to run at least once: no script trains on an empty data set."""
        outer = {kind: self._exits.pop(kind, _NOTHING) for kind in (ast.Break, ast.Continue)}
        ends = previous = _NOTHING
        while states != previous:
            previous = states
            ends = self._block(loop.body, states) | self._exits[ast.Continue]
            states |= _aged(ends)
        is_endless = isinstance(loop, ast.While) and is_constant(loop.test, True, 1)
        breaks = self._exits[ast.Break]
        self._exits.update(outer.items())
        after = self._block(loop.orelse, _NOTHING if is_endless else ends) | breaks
        return _aged(after) if any(map(self._steps, calls_under(loop.body))) else after

    def _steps(self, call: ast.Call) -> bool:
        return call in self.unit.steps or any(f in self._stepping for f in self.calls.targets(call))

    def _evaluate(self, statement: ast.stmt, states: States) -> States:
        for node in expressions(statement):
            states = self._expression(node, states)
            if isinstance(node, ast.Call) and any(
                isinstance(outer, Comprehension) for outer in self.program.ancestors(node)
            ):
                states |= self._expression(node, states)
        return states

    def _expression(self, node: ast.expr, states: States) -> States:
        if self._clears(node):
            return self._after_clearing(node, states)
        if not isinstance(node, ast.Call):
            return _with_plain(states) if self._presets(node) else states
        if node in self.setups:
            return _CLEAN
        if node in self.backwards:
            return self._after_backward(node, states)
        if node in self.unit.steps:
            stepped = {s if s is Grads.NONE else Grads.STEPPED for s in states}
            return frozenset(stepped) if self.unit.ends_round(node) else states
        if callees := [f for f in self.calls.targets(node) if f in self.routines]:
            return _NOTHING.union(*(self._call(callee, states) for callee in callees))
        find = self.calls.find
        if self._is_plain_backward(node) or find(node, self._is_plain_backward):
            states = _with_plain(states)
        is_cleared = find(node, self._clears)
        return self._after_clearing(node, states) if is_cleared else states

    def _presets(self, node: ast.expr) -> bool:
        """Whether it is the ``p.grad = ...`` of a loop over parameters, outside a step."""
        if not (isinstance(node, ast.Attribute) and node.attr == "grad" and is_store(node)):
            return False
        is_pending = self.before[self.program.statement(node)] & {*SCALED, Grads.UNSCALED}
        bindings = map(self.program.statement, self.program.definitions(node.value))
        return not is_pending and any(isinstance(binding, Loop) for binding in bindings)

    def _is_plain_backward(self, node: ast.expr) -> bool:
        is_backward = isinstance(node, ast.Call) and last_name(node) == "backward"
        return is_backward and node not in self.known and not self.switch.is_off(node)

    def _clears(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            owner = receiver(node)
            if last_name(node) == "zero_grad":
                return owner not in self.foreign
            return last_name(node) == "zero_" and "grad" in ast.unparse(node).split(".")
        return last_name(node) == "grad" and is_constant(self.calls.program.assigned(node), None)

    def _after_clearing(self, node: ast.expr, states: States) -> States:
        # With several optimizers, a model's `zero_grad` may leave our gradients alone.
        owner = receiver(node) if isinstance(node, ast.Call) else None
        is_ours = (self.is_alone or owner in self.unit.holders) and not self.unit.is_joint
        changes = dict.fromkeys((Grads.STEPPED, Grads.PLAIN), Grads.NONE)
        if is_ours:
            changes[Grads.SCALED] = Grads.NONE
            changes |= dict.fromkeys((Grads.FRESH, Grads.MIXED, Grads.STALE), Grads.DISCARDED)
        return frozenset(changes.get(state, state) for state in states)

    def _after_backward(self, node: ast.Call, states: States) -> States:
        if Grads.UNSCALED in states:
            raise Obstacle(node, "a backward pass may follow `unscale_` with no step between")
        if self.unit.is_plural and states & SCALED:
            raise Obstacle(
                node, "several optimizers accumulate in turn, so each needs its own scaler"
            )
        if Grads.DISCARDED in states:
            self.after_discarding.add(node)
        return frozenset(_WITH_SCALED.get(state, Grads.FRESH) for state in states)


def _aged(states: States) -> States:
    return frozenset(Grads.SCALED if state is Grads.FRESH else state for state in states)


def _with_plain(states: States) -> States:
    pending = {*SCALED, Grads.UNSCALED, Grads.MIXED, Grads.STALE}
    return frozenset(Grads.MIXED if state in pending else Grads.PLAIN for state in states)
