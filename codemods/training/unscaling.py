"""Decide where an optimizer's gradients are unscaled, so that every read sees what apex showed."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from itertools import islice

from codemods.program.syntax import argument, last_name, receiver, root
from codemods.training import callbacks
from codemods.training.amp_runs import AmpRuns
from codemods.training.effects import Effects
from codemods.training.gradient_state import SCALED, Conflict, GradientWalk, Grads
from codemods.training.hidden_conflicts import (
    implicit_reads,
    kept_gradients,
    losses_without_gradients,
)
from codemods.training.loop import Optimizer
from codemods.training.obstacle import Obstacle
from codemods.training.parameters import holds_exactly

_PENDING = {*SCALED, Grads.UNSCALED}


@dataclass
class Unscaling:
    """How GradScaler's usual order is written for one optimizer, if it has no ``conflicts``."""

    optimizer: Optimizer
    #: The walk over the program as it is, with no ``unscale_``.
    walk: GradientWalk
    conflicts: dict[Conflict, ast.AST]
    #: The work on gradients in functions that unknown code may call.
    callbacks: list[ast.expr]
    #: The steps that follow a scaled backward pass. The others stay as they are.
    steps: list[ast.Call] = field(default_factory=list)
    #: The statements that get an ``unscale_`` before them, with the optimizer's name there.
    unscales: dict[ast.stmt, ast.expr] = field(default_factory=dict)
    #: Between two backward passes ``unscale_`` is not allowed, so a clip is adjusted instead.
    clips: list[ast.Call] = field(default_factory=list)


def plan_unscaling(optimizer: Optimizer, effects: Effects, runs: AmpRuns) -> Unscaling:
    return _Planner(optimizer, effects, runs).plan()


class _Planner:
    def __init__(self, optimizer: Optimizer, effects: Effects, runs: AmpRuns) -> None:
        self.optimizer, self.effects, self.runs = optimizer, effects, runs
        self.calls, self.program = runs.calls, runs.program

    def plan(self) -> Unscaling:
        for node in kept_gradients(self.optimizer, self.effects):
            raise Obstacle(node, "these gradients are kept, and used where they may be scaled")
        walk = GradientWalk(self.optimizer, self.effects, self.runs)
        work = callbacks.gradient_work(self.optimizer, self.effects)
        hidden = [(conflict, node) for conflict, node in work if not self.runs.is_off(node)]
        plan = Unscaling(self.optimizer, walk, self._conflicts(walk), [node for _, node in hidden])
        plan.steps = [step for step, states in walk.at_step.items() if states & _PENDING]
        if self.optimizer.is_plural:
            plan.conflicts[Conflict.SEVERAL] = self.optimizer.backwards[0].statement
        # The walk shows when some callbacks run, as it does for `model.apply(clip)`.
        walked = {*walk.reads, *self.calls.nodes_below(walk.reads)}
        for conflict, node in hidden:
            if node not in walked:
                plan.conflicts.setdefault(conflict, node)
        for node in islice(implicit_reads(self.optimizer, self.effects), 1):
            plan.conflicts.setdefault(Conflict.READ, node)
        for sign in islice(losses_without_gradients(self.optimizer, self.effects), 1):
            plan.conflicts.setdefault(Conflict.NO_BACKWARD, plan.steps[0] if plan.steps else sign)
        while not plan.conflicts and (read := self._next_read(walk, plan)):
            if unscaled := self._unscale_before(read, plan):
                walk = unscaled
            elif isinstance(read, ast.Call) and self._is_adjustable(read, walk):
                plan.clips.append(read)
            else:
                plan.conflicts[Conflict.READ] = read
        return plan

    def _conflicts(self, walk: GradientWalk) -> dict[Conflict, ast.AST]:
        conflicts = dict(walk.conflicts)
        for step in self.optimizer.steps:
            states = walk.at_step.get(step, frozenset())
            if states & _PENDING and not states - {Grads.UNSET} <= _PENDING:
                conflicts.setdefault(Conflict.NO_BACKWARD, step)
            if states & _PENDING and not isinstance(self.program.parent(step), ast.Expr):
                conflicts.setdefault(Conflict.NO_STEP, step)  # There is no place for `update()`.
        if not any(states & _PENDING for states in walk.at_step.values()):
            conflicts.setdefault(Conflict.NO_BACKWARD, self.optimizer.steps[0])
        return conflicts

    def _next_read(self, walk: GradientWalk, plan: Unscaling) -> ast.expr | None:
        return next(
            (
                read
                for read in walk.reads
                if not any(self.program.contains(clip, read) for clip in plan.clips)
                and (not walk.is_after_training(read) or self._is_seen(read))
            ),
            None,
        )

    def _is_seen(self, read: ast.expr) -> bool:
        return self.calls.find(read, self.effects.uses_gradients) is not None

    def _unscale_before(self, read: ast.expr, plan: Unscaling) -> GradientWalk | None:
        """Try beside the step first: there one ``unscale_`` serves every branch that reads."""
        program = self.program
        places = [
            node
            for node in program.ancestors(read)
            if isinstance(node, ast.stmt) and not program.module(node).text(node).startswith("elif")
        ]
        steps = set(map(program.statement, plan.steps))
        for place in sorted(places, key=lambda s: steps.isdisjoint(program.block(s))):
            if place in plan.unscales or not (name := self._optimizer_at(place)):
                continue
            walk = GradientWalk(self.optimizer, self.effects, self.runs, [*plan.unscales, place])
            is_between = any(
                walk.reads.get(clip, SCALED) - SCALED - {Grads.NONE} for clip in plan.clips
            )
            if not (self._conflicts(walk) or read in walk.reads or is_between):
                plan.unscales[place] = name
                return walk
        return None

    def _optimizer_at(self, place: ast.stmt) -> ast.expr | None:
        """An expression for the optimizer that also holds at ``place``."""
        program = self.program
        named = [backward.optimizers[0] for backward in self.optimizer.backwards]
        named += filter(None, map(receiver, self.optimizer.steps))
        routine = program.routine(place)
        cls = program.class_of(routine)
        for node in sorted(named, key=lambda node: abs(node.lineno - place.lineno)):
            if cls and program.instance_of(root(node)) in program.family(cls):
                return node
            is_bound_later = any(
                program.routine(store) is routine
                and place.lineno <= getattr(store, "lineno", 0) <= node.lineno
                for store in program.definitions(root(node))
            )
            if program.routine(node) is routine and not is_bound_later:
                return node
        return None

    def _is_adjustable(self, call: ast.Call, walk: GradientWalk) -> bool:
        """A norm and its limit both grow with the scale, so a clip can be corrected for it."""
        params, limit = argument(call, "parameters", 0), argument(call, "max_norm", 1)
        if not (params and limit and self.calls.library(call).endswith("clip_grad_norm_")):
            return False
        models, optimizer = self.effects.models, self.optimizer
        is_all = last_name(params) == "master_params" or all(
            holds_exactly(given, params, models) for given in optimizer.given
        )
        # Cleared gradients give 0 at any scale; unscaled ones must not be corrected twice.
        return (
            is_all
            and walk.reads[call] <= {*SCALED, Grads.NONE}
            and len(self.effects.optimizers) == 1
            and not any(backward.is_delayed for backward in optimizer.backwards)
        )
