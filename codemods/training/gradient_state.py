"""Walk the program, knowing only what state one optimizer's gradients are in.

apex unscaled after every backward pass, and let anything happen between that and the step.
GradScaler allows one order: backward passes, at most one ``unscale_``, the step, ``update``. This
walk finds each place at which some path leaves that order.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import product
from typing import TypeAlias

from codemods.program.conditions import Facts, conjuncts, guards
from codemods.program.syntax import Loop, arguments, last_name, receiver
from codemods.torch_api import libraries
from codemods.training.amp_runs import AmpRuns
from codemods.training.effects import Effects
from codemods.training.loop import Optimizer
from codemods.training.optimizers import handed_away
from codemods.training.parameters import holds_only
from codemods.training.program_walk import ProgramWalk


class Grads(Enum):
    #: Mixed precision has not been set up yet.
    UNSET = auto()
    NONE = auto()
    #: Scaled, by a backward pass of this very iteration.
    FRESH = auto()
    #: Scaled, and carried over from an earlier iteration.
    CARRIED = auto()
    #: Scaled, and left over when the loop ended.
    LEFTOVER = auto()
    UNSCALED = auto()
    #: Used by a step, and not cleared since.
    STEPPED = auto()
    #: From a backward pass that was not scaled, or was scaled for another optimizer.
    OTHER = auto()


class Conflict(Enum):
    """What the usual order of GradScaler's calls cannot do as apex did."""

    READ = "gradients may be read here between two backward passes"
    NO_STEP = "this backward pass may follow one whose step was left out"
    DISCARDED = "gradients are cleared here before a step has used them"
    STALE = "the gradients of the last step may still be there at this backward pass"
    MIXED = "this may add gradients to those of another backward pass"
    NO_BACKWARD = "this step may come with no gradients"
    SEVERAL = "this backward pass serves several optimizers"


States: TypeAlias = frozenset[Grads]
SCALED: States = frozenset({Grads.FRESH, Grads.CARRIED, Grads.LEFTOVER})
_PENDING = SCALED | {Grads.UNSCALED}
_CLEAN: States = frozenset({Grads.NONE})
#: Each one doubles the number of walks.
_MAX_OPTIONS = 3


class GradientWalk(ProgramWalk[Grads]):
    """``unscales`` are the statements that get an ``unscale_`` before them."""

    def __init__(
        self,
        optimizer: Optimizer,
        effects: Effects,
        runs: AmpRuns,
        unscales: Collection[ast.stmt] = (),
    ) -> None:
        self.optimizer, self.effects, self.runs, self.unscales = optimizer, effects, runs, unscales
        self._own = {backward.call for backward in optimizer.backwards}
        self._scaled = {b.call for other in effects.optimizers for b in other.backwards}
        self._steps = {step for other in effects.optimizers for step in other.steps}
        self._setups = {setup.call for setup in optimizer.setups}
        super().__init__(runs.calls, runs.calls.above([*self._setups, *self._steps, *self._scaled]))
        self.conflicts: dict[Conflict, ast.AST] = {}
        #: What may read gradients while they are scaled, with the states that it meets.
        self.reads: dict[ast.expr, States] = {}
        #: What is seen to use the gradients that a step has left.
        self.after_step: dict[ast.expr, None] = {}
        self.at_step: dict[ast.Call, States] = {}
        #: Where what the last iterations of a loop added up is thrown away.
        self.dropped_leftovers: list[ast.expr] = []
        self._last_other: ast.expr | None = None
        for options in self._choices():
            self._options = options
            self._results.clear()
            self._walk_program()

    def _choices(self) -> Iterator[Facts]:
        """Every way in which the tests that are fixed for a run may come out.

        No run takes one arm of ``if args.accumulation > 1`` and later the other.
        """
        runs, iterations = self.runs, self.effects.iterations
        clears = filter(None, map(self.program.call_of, self.program.attributes("zero_grad")))
        events = [*self._own, *self.optimizer.steps, *filter(iterations.contains, clears)]
        tests = (t for e in events for g in guards(self.program, e) for t in conjuncts(*g))
        fixed = (test for test in tests if runs.truth(test[0]) is None and runs.is_option(test[0]))
        keys = list(runs.conditions.facts(fixed))[:_MAX_OPTIONS]
        for values in product((True, False), repeat=len(keys)):
            yield dict(zip(keys, values, strict=True))

    def _walk_program(self) -> None:
        for routine in self.routines:
            if isinstance(routine, ast.Module):
                self.call(routine, frozenset({Grads.UNSET}))
        # Code that we cannot see may call these any number of times, in any order.
        setting_up = self.calls.above(self._setups)
        states, previous = _CLEAN, None
        while states != previous:
            previous = states
            for routine in self.callbacks():
                if routine in setting_up:
                    after = self.call(routine, frozenset({Grads.UNSET})) or states
                    states |= _changed(after, {Grads.UNSET, *SCALED}, Grads.NONE)
                else:
                    after = self.call(routine, states) or states
                    states |= _changed(after, {Grads.FRESH}, Grads.CARRIED)

    def assume(self, test: ast.expr, holds: bool, state: States) -> States | None:
        answers = self.runs.truth(test), self.runs.conditions.truth(test, self._options)
        return None if (not holds) in answers else state

    def next_iteration(self, loop: Loop, state: States) -> States:
        is_outer = self._steps_in(loop)
        return _changed(state, {Grads.FRESH}, Grads.CARRIED) if is_outer else state

    def after_loop(self, loop: Loop, state: States) -> States:
        return _changed(state, SCALED, Grads.LEFTOVER) if self._steps_in(loop) else state

    def _steps_in(self, loop: Loop) -> bool:
        stepping = self.calls.above(self.optimizer.steps)
        return any(
            node in self.optimizer.steps or any(f in stepping for f in self.entered(node))
            for node in ast.walk(loop)
            if isinstance(node, ast.Call) and self.program.routine(node) in stepping
        )

    def evaluate(self, statement: ast.stmt, state: States) -> States | None:
        if statement in self.unscales:
            if not state <= SCALED:
                self.conflicts.setdefault(Conflict.NO_BACKWARD, statement)
            state = frozenset({Grads.UNSCALED})
        return super().evaluate(statement, state)

    def expression(self, node: ast.expr, states: States) -> States:
        if node in self._setups:
            return _changed(states, {Grads.UNSET, Grads.STEPPED, *SCALED}, Grads.NONE)
        if states == {Grads.UNSET} or self.runs.is_off(node):
            return states
        if states & _PENDING and (call := self.calls.find(node, self._may_step)):
            assert isinstance(call, ast.Call)
            raise handed_away(call)
        if isinstance(node, ast.Call) and node in self._own:
            return self._backward(node, states)
        if isinstance(node, ast.Call) and node in self.optimizer.steps:
            return self._step(node, states)
        if node in self._steps:
            return states
        if node in self._scaled or self._may_add_gradients(node, states):
            self._last_other = node
            if states & _PENDING:
                self.conflicts.setdefault(Conflict.MIXED, node)
            states |= _changed(states, {Grads.NONE, Grads.STEPPED}, Grads.OTHER)
        if states & SCALED and self._may_read(node):
            self.reads[node] = self.reads.get(node, frozenset()) | states
        if Grads.STEPPED in states and (use := self.calls.find(node, self._computes)):
            self.after_step[use] = None
        return self._cleared(node, states)

    def _backward(self, node: ast.Call, states: States) -> States:
        for state, conflict in (
            (Grads.UNSCALED, Conflict.NO_STEP),
            (Grads.STEPPED, Conflict.STALE),
            (Grads.OTHER, Conflict.MIXED),
        ):
            if state in states:
                cause = self._last_other if state is Grads.OTHER else None
                self.conflicts.setdefault(conflict, cause or node)
        return frozenset({Grads.FRESH})

    def _step(self, node: ast.Call, states: States) -> States:
        self.at_step[node] = self.at_step.get(node, frozenset()) | states
        # A step that raises has unscaled the gradients, and `update` is not reached.
        self.jump(ast.Raise, _changed(states, SCALED, Grads.UNSCALED))
        return _changed(states, {*_PENDING, Grads.OTHER}, Grads.STEPPED)

    def is_after_training(self, read: ast.expr) -> bool:
        """Whether it meets only what a loop left over. Unknown code is not taken to read that."""
        is_outside = not self.effects.iterations.contains(read)
        met = self.reads[read] & SCALED
        return met == {Grads.LEFTOVER} or (is_outside and Grads.FRESH not in met)

    def _may_step(self, node: ast.expr) -> bool:
        """A step by unknown code does no harm while no scaled gradients are waiting."""
        return self.effects.may_step(node, self.optimizer) and not self.runs.is_off(node)

    def _may_read(self, node: ast.expr) -> bool:
        find, effects = self.calls.find, self.effects
        if isinstance(node, ast.Yield | ast.YieldFrom):
            return True  # Whoever runs the generator has the gradients now.
        tests = effects.uses_gradients, effects.reaches_parameters, self._sets_scale
        return any(find(node, test) for test in tests)

    def _sets_scale(self, node: ast.expr) -> bool:
        """The gradients have to be unscaled by the scale that they were made with."""
        name = self.program.qualified(node.func) if isinstance(node, ast.Call) else ""
        return name.startswith(("apex.", "amp_shim.")) and name.endswith(".load_state_dict")

    def _computes(self, node: ast.expr) -> bool:
        """Whether it uses a gradient for more than a log, outside an optimizer's own code."""
        if not self.effects.uses_gradients(node) or self._is_logged(node):
            return False
        cls = self.program.class_of(self.program.routine(node))
        return not (cls and any(map(libraries.is_optimizer, self.program.library_bases(cls))))

    def _is_logged(self, node: ast.expr) -> bool:
        """Whether its statement calls a method of a library's logger, and no code of ours."""
        match self.program.statement(node):
            case ast.Expr(ast.Call(ast.Attribute(attr=name)) as call):
                return name in libraries.REPORTS and not self.calls.may_run(call)
        return False

    def _may_add_gradients(self, node: ast.expr, states: States) -> bool:
        find = self.calls.find
        if find(node, self._is_plain_backward):
            return True
        if states & _PENDING:
            return False  # What follows also counts as a read, which needs them unscaled first.
        return bool(find(node, self.effects.sets_gradients)) or (
            self.effects.iterations.contains(node) and bool(find(node, self._may_run_backward))
        )

    def _is_plain_backward(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call) or last_name(node) != "backward":
            return False
        return node not in self._scaled and not self.runs.is_off(node) and not self.entered(node)

    def _may_run_backward(self, node: ast.expr) -> bool:
        """A library's adversarial attack, say, may leave gradients on the model."""
        effects = self.effects
        if not (isinstance(node, ast.Call) and node.args and effects.is_given_parameters(node)):
            return False
        if libraries.is_class(self.calls.library(node)) or effects.is_without_grad(node):
            return False
        made = effects.origins.of(receiver(node) or node.func)
        given = (
            value
            for call in (node, *made)
            if isinstance(call, ast.Call)
            for value in arguments(call)
        )
        return any(value in effects.models for value in given)

    def _cleared(self, node: ast.expr, states: States) -> States:
        if not self.calls.find(node, self._may_clear):
            return states
        if states & {Grads.FRESH, Grads.CARRIED}:
            self.conflicts.setdefault(Conflict.DISCARDED, node)
        if Grads.LEFTOVER in states and node not in self.dropped_leftovers:
            self.dropped_leftovers.append(node)
        if (self._clears_all(node) and self._is_plain_clear(node)) or self._always_clears(node):
            return _changed(states, {*SCALED, Grads.STEPPED, Grads.OTHER}, Grads.NONE)
        return states | _changed(states, SCALED, Grads.NONE)

    def _may_clear(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Attribute) and self.effects.clears(node):
            return self.effects.may_hold_parameters(node.value)
        if not (isinstance(node, ast.Call) and last_name(node) == "zero_grad"):
            return False
        others = (o for o in self.effects.optimizers if o is not self.optimizer)
        return not any(receiver(node) in other.holders for other in others)

    def _is_plain_clear(self, node: ast.expr) -> bool:
        """False for a ``zero_grad`` of the project's that does something else."""
        own = self.calls.targets(node) if isinstance(node, ast.Call) else []
        bodies = [self.calls.body(function) for function in own]
        return not self.calls.find(node, self.effects.sets_gradients) and all(
            any(map(self._may_clear, body)) or any(last_name(n) == "zero_grad" for n in body)
            for body in bodies
        )

    def _clears_all(self, node: ast.expr) -> bool:
        owner = receiver(node) if isinstance(node, ast.Call) else None
        if owner is None or last_name(node) != "zero_grad":
            return False
        models = self.effects.models
        return owner in self.optimizer.holders or all(
            holds_only(given, owner, models) for given in self.optimizer.given
        )

    def _always_clears(self, node: ast.expr) -> bool:
        """Whether it is ``p.grad = None`` for all parameters, or calls a helper that clears."""
        program, models = self.program, self.effects.models
        if isinstance(node, ast.Attribute):
            loop = next(iter(program.loops(node)), None)
            listed = loop.iter if isinstance(loop, ast.For) else None
            owner = receiver(listed) if isinstance(listed, ast.Call) else None
            return (
                last_name(listed) == "parameters"
                and owner is not None
                and all(holds_only(given, owner, models) for given in self.optimizer.given)
            )
        targets = self.calls.targets(node) if isinstance(node, ast.Call) else []
        return bool(targets) and all(
            any(isinstance(s, ast.Expr) and self._clears_all(s.value) for s in function.body)
            and not any(isinstance(inner, ast.Return) for inner in ast.walk(function))
            for function in targets
        )


def _changed(states: States, old: Collection[Grads], new: Grads) -> States:
    return frozenset(new if state in old else state for state in states)
