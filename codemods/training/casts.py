"""Find the statements that need autocast.

apex cast the whole process. Autocast goes around each statement that runs a module, around each
product in the training loop, and around all that a float16 result flows into. The statements are
those of the *drivers*: the routines that set up, run backward or step, and their callers. A call of
any other function is cast as a whole.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property

from codemods.program.calls import Code
from codemods.program.liveness import live_functions
from codemods.program.program import Routine, closure
from codemods.program.scopes import Function
from codemods.program.syntax import (
    arguments,
    blocks,
    expressions,
    flatten,
    is_pure,
    items,
    last_name,
    parts,
    position,
    root,
)
from codemods.torch_api import precision
from codemods.training.activity import Activity
from codemods.training.amp_runs import AmpRuns
from codemods.training.half_values import HalfValues, halved_by_hand
from codemods.training.loop import Backward
from codemods.training.obstacle import Obstacle
from codemods.training.operations import Operations

_MANY = 4


def is_backward(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node) == "backward"


def _switches_to_eval(node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and last_name(node) == "eval" and not node.args


class Casts:
    """Where mixed precision is being added, evaluation stays in float32."""

    def __init__(self, ops: Operations, runs: AmpRuns, backwards: Sequence[Backward]) -> None:
        self.ops, self.runs, self.calls, self.program = ops, runs, ops.calls, ops.program
        self.backwards, self.training_only = backwards, runs.is_added
        steps = [step for optimizer in ops.effects.optimizers for step in optimizer.steps]
        self.events = {*(s.call for s in runs.setups), *(b.call for b in backwards), *steps}
        self.iterations = ops.effects.iterations
        self.is_in_iteration = self.iterations.contains
        self.drivers = dict.fromkeys(self.calls.above(sorted(self.events, key=position)))
        self.live = dict.fromkeys(live_functions(self.program, self.drivers))
        halved = halved_by_hand(ops)
        self.half_inputs = [
            node for node in halved if self.is_alive(node) and not runs.is_off(node)
        ]
        self._below = cache(self._list_below)
        #: Each statement that needs autocast, with the expressions that are the reason.
        self.marks: dict[ast.stmt, list[ast.expr]] = {}
        #: The operands of operations that no statement of a driver leads to.
        self.uncovered: list[ast.expr] = []
        #: The outputs that are widened once, in place of many blocks further on.
        self.widened: list[ast.expr] = []
        self._mark()
        while more := self._more_drivers():
            self.drivers |= dict.fromkeys(more)
            self._mark()
        self.widened += filter(None, map(self._piece_worth_widening, self._candidates))
        if self.widened:
            self._mark()
        self._check_losses()

    def is_alive(self, node: ast.AST) -> bool:
        routine = self.program.routine(node)
        return routine in self.live or routine in self.drivers

    def plain_backward_passes(self) -> Iterator[ast.expr]:
        """Those that follow a forward pass under autocast, in the same routine or below it."""
        for routine in dict.fromkeys(map(self.program.routine, self.marks)):
            found = (self.calls.find(node, is_backward) for node in self.calls.body(routine))
            yield from filter(None, found)

    # What is cast

    @cached_property
    def forwards(self) -> list[Code]:
        """All code that a module may run, since a container of modules hides its calls."""
        methods = [f for f in self.live if f.name == "forward" and self.program.class_of(f)]
        return closure(methods, self.calls.callees)

    def code_under_autocast(self, own: Sequence[ast.expr]) -> list[ast.expr]:
        """Every expression that may run under blocks which hold these."""
        called = dict.fromkeys([*self.calls.below(own), *self.forwards])
        inner = (node for code in called for node in self.calls.body(code))
        return [node for node in dict.fromkeys([*own, *inner]) if not self.runs.is_off(node)]

    def cast_parts(self, statement: ast.stmt) -> Sequence[ast.expr]:
        if hoisted := self.hoisted(statement):
            return [node for value in hoisted for node in parts(value)]
        return expressions(statement)

    def interruption(self, statement: ast.stmt) -> ast.expr | None:
        """What must not happen under autocast, which would cast it or outlive the block."""
        for backward in self.backwards:
            if statement is backward.statement:
                return backward.call
        pauses = (n for n in expressions(statement) if isinstance(n, ast.Yield | ast.YieldFrom))
        return next(pauses, None) or next(filter(self._is_event, expressions(statement)), None)

    def _is_event(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return False
        is_plain = any(node is backward.plain for backward in self.backwards)
        return (
            is_plain
            or node in self.events
            or any(code in self.drivers for code in self.calls.targets(node))
        )

    def hoisted(self, statement: ast.stmt) -> list[ast.expr]:
        """The arguments that are computed under autocast ahead of a statement that cannot be."""
        blocker = self.interruption(statement)
        if blocker is None:
            return []
        values = [b.loss for b in self.backwards if b.statement is statement]
        if not values and getattr(statement, "value", None) is blocker:
            given = (
                arguments(blocker)
                if isinstance(blocker, ast.Call)
                else [getattr(blocker, "value", None)]
            )
            values = [value for value in given if value and not isinstance(value, ast.Starred)]
        reasons = self.marks[statement]
        found = [v for v in values if any(self.program.contains(v, node) for node in reasons)]
        is_complete = all(any(self.program.contains(v, n) for v in found) for n in reasons)
        is_safe = all(value in found or is_pure(value) for value in values) and not any(
            self._is_event(node) for value in found for node in parts(value)
        )
        if not (is_complete and is_safe):
            raise Obstacle(
                statement,
                "this statement runs a forward pass and also computes or applies gradients, "
                "and only the first may be under autocast",
                "split it in two",
            )
        return found

    # Marking

    def _mark(self) -> None:
        self.activity = Activity(self.runs, self.drivers)
        self.half = HalfValues(self.ops, self.half_inputs, self.widened)
        self.marks.clear()
        self._candidates = {
            statement: [node for node in expressions(statement) if self._runs_here(node)]
            for routine in self.drivers
            for statement in flatten(routine.body)
            if self.activity.may_be_on(statement)
        }
        for statement, nodes in self._candidates.items():
            is_training = self.is_in_iteration(statement)
            if self.training_only and not self._trains(statement):
                continue
            test = self.ops.may_lower if is_training or self.half_inputs else self.ops.runs_module
            if reasons := [node for node in nodes if self.calls.find(node, test)]:
                self.marks[statement] = reasons
        size = -1
        while size != (size := len(self.half.flow.holders) + len(self.marks)):
            own = [node for statement in self.marks for node in self.cast_parts(statement)]
            self.half.add(
                node for node in self.code_under_autocast(own) if self.ops.may_lower(node)
            )
            self._mark_consumers()

    def _trains(self, statement: ast.stmt) -> bool:
        helpers = (n for n in expressions(statement) if not self.ops.models.callee(n))
        bodies = (self.calls.body(code) for n in helpers for code in self.calls.may_run(n))
        is_evaluation = any(_switches_to_eval(node) for body in bodies for node in body)
        return self.iterations.precedes_backward(statement) and not is_evaluation

    def _runs_here(self, node: ast.expr) -> bool:
        """Whether it computes when its statement runs, other than by entering a driver."""
        program = self.program
        functions = (outer for outer in program.ancestors(node) if isinstance(outer, ast.Lambda))
        if any(not program.call_around(function) for function in functions):
            return False
        if isinstance(node, ast.Name) or (
            isinstance(node, ast.Attribute) and program.resolve(node)
        ):
            return False
        is_ours = isinstance(node, ast.Call) and self.calls.library(node).startswith(
            ("apex.amp.", "amp_shim.")
        )
        return not (is_ours or self.runs.is_off(node) or self.calls.find(node, self._is_event))

    def _mark_consumers(self) -> None:
        program = self.program
        inside = set(self.forwards)
        self.uncovered = []
        # Evaluation that is left in float32 also gets float32 from the models.
        half = self._from_training() if self.training_only else self.half
        for node, use in half.uses():
            routine, statement = program.routine(use), program.statement(use)
            if not self.half.needs_autocast(use) or self.runs.is_off(use):
                continue
            if routine in self.drivers:
                leading = [(statement, use)] if use in self._candidates.get(statement, ()) else []
            else:
                leading = [
                    (caller, call)
                    for caller, nodes in self._candidates.items()
                    for call in nodes
                    if routine in self._below(call)
                ]
                is_torch = isinstance(use, ast.Call) and (
                    self.ops.name(use) or self.ops.models.callee(use)
                )
                if is_torch and not leading and routine not in inside and routine in self.live:
                    self.uncovered.append(node)
            for caller, reason in (
                leading if routine not in inside or routine in self.drivers else ()
            ):
                if reason not in self.marks.setdefault(caller, []):
                    self.marks[caller].append(reason)

    def _piece_worth_widening(self, statement: ast.stmt) -> ast.expr | None:
        """Like ``outputs[0].view(n, -1)``, if many sums follow and ``outputs`` is not reused."""
        if not (isinstance(statement, ast.Assign) and statement.value in self.half.flow.holders):
            return None
        whole = root(value := statement.value)
        steps = (node for node in parts(value) if self.program.contains(node, whole))
        is_piece = all(
            last_name(node) in ("", *precision.RESHAPES) for node in steps if node != whole
        )
        stores = self.program.definitions(whole)
        if not (is_piece and len(stores) == 1 and self.program.references(stores[0]) == [whole]):
            return None
        uses = [use for _, use in HalfValues(self.ops, [value]).uses()]
        marked = {self.program.statement(use) for use in uses} & self.marks.keys()
        return value if len(marked) >= _MANY and not any(map(self.ops.may_lower, uses)) else None

    def _list_below(self, node: ast.expr) -> frozenset[Code]:
        return frozenset(self.calls.below([node]))

    def _more_drivers(self) -> list[Routine]:
        """The functions that run a model where no block around a call would reach."""
        program, ops = self.program, self.ops
        found: list[Routine] = []
        for statement, reasons in self.marks.items():
            is_header = bool(blocks(statement)) and any(
                map(self.interruption, flatten([statement]))
            )
            is_header = is_header and all(b.statement is not statement for b in self.backwards)
            for call in (node for node in reasons if isinstance(node, ast.Call)):
                targets = [] if ops.models.callee(call) else self.calls.targets(call)
                found += [
                    f
                    for f in targets
                    if is_header or self.calls.is_generator(f) or self._enters_trainer(call, f)
                ]
        if not self.training_only:
            covered = {*self.forwards}.union(
                *(self._below(n) for r in self.marks.values() for n in r)
            )
            for holder in ops.models.flow.holders:
                routine = program.routine(holder)
                is_new = routine not in covered and routine not in self.drivers
                if (
                    is_new
                    and routine in self.live
                    and any(map(ops.runs_model, self.calls.body(routine)))
                ):
                    found += self._callbacks_above(routine)
        return [routine for routine in dict.fromkeys(found) if routine not in self.drivers]

    def _callbacks_above(self, routine: Routine) -> Iterable[Routine]:
        """Those of its callers that the drivers never call, so that only unseen code does."""
        return (
            caller
            for caller in self.calls.above(routine.body[:1])
            if caller in self.live
            and isinstance(caller, Function)
            and (self.calls.escapes(caller) or not self.calls.callers(caller))
        )

    def _enters_trainer(self, call: ast.Call, method: Function) -> bool:
        """Only the methods of the object that sets up know whether mixed precision is on."""
        program = self.program
        owners = (program.class_of(program.routine(setup.call)) for setup in self.runs.setups)
        kin = [cls for owner in owners if owner for cls in program.family(owner)]
        is_outside = program.class_of(program.routine(call)) not in kin
        is_known = self.activity.is_always_on(program.statement(call))
        return is_outside and not is_known and program.class_of(method) in kin

    def _is_lazy(self, node: ast.expr) -> bool:
        """Whether it runs only when a generator or a ``map`` in a variable is consumed."""
        for outer in (node, *self.program.ancestors(node)):
            parent = self.program.parent(outer)
            is_kept = isinstance(parent, ast.Assign) and len(items(parent.targets[0])) == 1
            if is_kept and (isinstance(outer, ast.GeneratorExp) or last_name(outer) == "map"):
                return True
        return False

    def _check_losses(self) -> None:
        for node in (node for reasons in self.marks.values() for node in reasons):
            if self._is_lazy(node):
                raise Obstacle(
                    node, "this forward pass runs later, when it is iterated", "use a list"
                )
        for backward in self.backwards:
            if not self.activity.may_be_on(backward.statement):  # As in a notebook out of order.
                raise Obstacle(backward.statement, "no `initialize` is seen to run before this")
            above = self.calls.above([backward.call])
            if not any(self.program.routine(statement) in above for statement in self.marks):
                raise Obstacle(
                    backward.statement,
                    "the forward pass behind this loss cannot be found",
                    "compute the loss in this function or in its caller",
                )

    def half_operands_in(self, statement: ast.stmt) -> list[ast.expr]:
        """What an evaluation is handed in float16, and would fail on if it ran in float32."""
        inside = {node for code in self.forwards for node in self.calls.body(code)}
        below = self.calls.nodes_below(self.marks[statement])
        reached = {*below, *expressions(statement)} - inside
        half = self._from_training()
        return [node for node, use in half.uses() if use in reached and half.needs_autocast(use)]

    def _from_training(self) -> HalfValues:
        marked = (
            n for s, reasons in self.marks.items() if self.is_in_iteration(s) for n in reasons
        )
        return HalfValues(
            self.ops, [*self.half_inputs, *filter(self.ops.is_used, marked)], self.widened
        )
