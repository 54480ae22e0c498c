"""Make every read of the gradients see them unscaled, as it did under apex."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from codemods.migration.apex.uses import member_of_amp
from codemods.migration.operations import Operations
from codemods.migration.patch import Patch
from codemods.migration.proportion import returns_multiple_of_gradients
from codemods.migration.switch import Switch
from codemods.migration.timeline import SCALED, Grads, Timeline
from codemods.migration.training import Unit
from codemods.program.syntax import (
    Loop,
    arguments,
    calls,
    expressions,
    last_name,
    position,
    receiver,
    root,
)
from codemods.training.obstacle import Obstacle

_HOOK = re.compile(r"(?i)hook|callback|fire|trigger|emit|\Aon_|backward")
_CLIP_NORM = ("torch.nn.utils.clip_grad_norm_", "torch.nn.utils.clip_grad_norm")


@dataclass
class Reads:
    timeline: Timeline
    #: The statements that get an ``unscale_`` before them, with its optimizers.
    unscales: dict[ast.stmt, Sequence[ast.expr]] = field(default_factory=dict)
    #: Between two backward passes ``unscale_`` is not allowed, so these are adjusted instead.
    limits: list[ast.expr] = field(default_factory=list)
    results: list[ast.Call] = field(default_factory=list)


class Gradients:
    def __init__(self, unit: Unit, units: Sequence[Unit], ops: Operations, switch: Switch) -> None:
        self.unit, self.units, self.ops, self.switch = unit, units, ops, switch
        self.calls, self.program = ops.calls, ops.program
        self.all_steps = {step for other in units for step in other.steps}

    def plan(self, patch: Patch) -> Reads:
        reads = Reads(self._timeline([]))
        reads.timeline.scaled_steps()
        self._check_o2(reads.timeline, patch)
        for statement in list(reads.timeline.before):
            read = self._read(statement, reads.timeline)
            is_leftover = Grads.FRESH not in reads.timeline.before[statement]
            if read is None or (is_leftover and reads.timeline.is_over(statement)):
                continue
            if not self._unscale(statement, reads):
                self._adjust(read, reads)
        return reads

    def _check_o2(self, timeline: Timeline, patch: Patch) -> None:
        """At O2 the optimizer never read the model's own gradients, so a clip of them was idle."""
        levels = [setup.levels for setup in self.unit.setups]
        for statement, states in timeline.before.items() if any("O2" in s for s in levels) else ():
            for call in calls(statement) if states & SCALED else ():
                is_clip = self.calls.find(call, _is_clip)
                if not is_clip or self._is_of_masters(call) or timeline.enters(call):
                    continue
                if all(level <= {"O0", "O2"} for level in levels):
                    raise Obstacle(
                        call,
                        "at O2 this clip never reached the master weights, and natively it would",
                        "clip `amp.master_params(optimizer)`, or delete the clip",
                    )
                patch.note(call, "in a run at O2 this clip had no effect, and now it has")

    def _is_of_masters(self, call: ast.Call) -> bool:
        made = (source for value in arguments(call) for source in self.calls.sources(value))
        is_given = any(_names_masters(node) for source in made for node in ast.walk(source))
        return is_given or bool(self.calls.find(call, _names_masters))

    def _timeline(self, unscales: Sequence[ast.stmt]) -> Timeline:
        return Timeline(self.unit, self.units, self.calls, self.switch, unscales)

    def _read(self, statement: ast.stmt, timeline: Timeline) -> ast.expr | None:
        """What, in this statement, may read gradients while they are scaled."""
        states = timeline.before[statement]
        if not states & {*SCALED, Grads.MIXED, Grads.STALE}:
            return None
        if not self.all_steps.isdisjoint(calls(statement)):
            return None
        if any(map(timeline.enters, calls(statement))):
            # The walk comes to the callee's statements by itself.
            return next(filter(self.ops.reads_gradients, expressions(statement)), None)
        if read := self.calls.does(statement, self.ops.reads_gradients):
            return read
        pauses = (n for n in expressions(statement) if isinstance(n, ast.Yield | ast.YieldFrom))
        if Grads.FRESH in states and (pause := next(pauses, None)):
            return pause  # Whoever runs the generator has the gradients now.
        routine = self.program.routine(statement)
        steps = [step for step in self.unit.steps if self.program.routine(step) is routine]
        is_before_step = not steps or any(position(statement) < position(step) for step in steps)
        if Grads.FRESH in states and is_before_step and not self._precedes_backward(statement):
            unknown = (c for c in calls(statement) if not self.calls.targets(c))
            unknown = (
                c for c in unknown if not (self.ops.is_bookkeeping(c) or self.ops.is_forward(c))
            )
            return self.calls.does(statement, self._is_blind) or next(unknown, None)
        return None

    def _precedes_backward(self, statement: ast.stmt) -> bool:
        """Between two backward passes, an unknown call is the next forward pass."""
        return any(
            self.program.routine(backward.statement) is self.program.routine(statement)
            and position(statement) < position(backward.statement)
            for backward in self.unit.backwards
        ) and not any(_HOOK.search(last_name(call)) for call in calls(statement))

    def _is_blind(self, call: ast.expr) -> bool:
        """A call that we cannot see into, and that has a way to the gradients."""
        if not isinstance(call, ast.Call) or self.calls.targets(call):
            return False
        name = self.program.qualified(call.func)
        if name.startswith("builtins.") or member_of_amp(name) or name == "torch.save":
            return False
        return bool(
            (self.ops.is_opaque(call) and not self.ops.is_forward(call))
            or (_HOOK.search(last_name(call)) and last_name(call) != "backward")
            or any(
                node in self.ops.models.holders
                or node in self.unit.holders
                or self.program.instance_of(node)
                or last_name(node).endswith("parameters")
                for node in arguments(call)
            )
        )

    def _unscale(self, statement: ast.stmt, reads: Reads) -> bool:
        """Try beside the step first: there one ``unscale_`` serves every branch that reads."""
        outward = [statement, *self.program.ancestors(statement)]
        places = [
            node for node in outward if isinstance(node, ast.stmt) and not self._is_elif(node)
        ]
        steps = {self.unit.rounds.get(s) or self.program.statement(s) for s in self.unit.steps}
        for place in sorted(places, key=lambda s: steps.isdisjoint(self.program.block(s))):
            try:
                timeline = self._timeline([*reads.unscales, place])
                timeline.scaled_steps()
            except Obstacle:
                continue
            if not timeline.before[statement] & {*SCALED, Grads.MIXED, Grads.STALE}:
                reads.timeline = timeline
                reads.unscales[place] = self._optimizers_at(place)
                return True
        return False

    def _is_elif(self, statement: ast.stmt) -> bool:
        return self.program.module(statement).text(statement).startswith("elif")

    def _optimizers_at(self, place: ast.stmt) -> Sequence[ast.expr]:
        program = self.program
        routine = program.routine(place)
        named = [backward.optimizers for backward in self.unit.backwards]
        if not self.unit.is_joint:
            named += [[owner] for step in self.unit.steps if (owner := receiver(step))]
        nearest = sorted(named, key=lambda nodes: abs(nodes[0].lineno - place.lineno))
        for nodes in nearest:
            loops = [n for n in program.ancestors(nodes[0]) if isinstance(n, Loop)]
            is_bound = any(
                not program.contains(loop, place) and program.contains(loop, binding)
                for loop in loops
                for binding in program.definitions(root(nodes[0]))
            )
            if program.routine(nodes[0]) is routine and not is_bound:
                return nodes
        cls = program.class_of(routine)
        for nodes in nearest if cls else ():
            if all(cls and program.instance_of(root(n)) in program.family(cls) for n in nodes):
                return nodes
        raise Obstacle(
            place, "gradients are read where the optimizer is not at hand for `unscale_`"
        )

    def _adjust(self, read: ast.expr, reads: Reads) -> None:
        """A norm and its limit both grow with the scale, so they can be corrected for it."""
        program = self.program
        call = program.call_around(read) if last_name(read) == "master_params" else read
        is_delayed = any(backward.is_delayed for backward in self.unit.backwards)
        states = reads.timeline.before[program.statement(read)]
        # Cleared gradients give 0 at any scale; unscaled ones must not be corrected twice.
        is_simple = states <= {*SCALED, Grads.NONE} and not is_delayed and len(self.units) == 1
        if isinstance(call, ast.Call) and is_simple and self._is_only_read(call):
            is_used = not isinstance(program.parent(call), ast.Expr)
            limits = [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "max_norm")]
            is_clip = program.qualified(call.func).replace(".clip_grad.", ".") in _CLIP_NORM
            if (is_clip and limits) or returns_multiple_of_gradients(call, self.calls):
                reads.limits += limits if is_clip else []
                reads.results += [call] if is_used else []
                return
        raise Obstacle(
            read,
            "gradients may be read here between backward passes, when GradScaler has them scaled",
            "move this next to the step",
        )

    def _is_only_read(self, call: ast.Call) -> bool:
        others = (
            c for c in calls(self.program.statement(call)) if not self.program.contains(call, c)
        )
        return not any(self.calls.find(other, self.ops.reads_gradients) for other in others)


def _is_clip(node: ast.expr) -> bool:
    return last_name(node).startswith("clip_grad")


def _names_masters(node: ast.AST) -> bool:
    return last_name(node) in ("master_params", "param_groups")
